target_sources(usmm_objects PRIVATE recorder.cc recording.cc tags.cc trace_file.cc)
