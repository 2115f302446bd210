target_sources(usmm_objects PRIVATE backends.cc)
