// Marks what the shared library exports. Everything else is hidden.
#ifndef USMM_EXPORT_H_
#define USMM_EXPORT_H_

#define USMM_API __attribute__((visibility("default")))

#endif  // USMM_EXPORT_H_
