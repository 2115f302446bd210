// All of usmm's C++ interface but the adapters and the Backend vtable. Start at usmm/device.h.
#ifndef USMM_USMM_H_
#define USMM_USMM_H_

#include "usmm/buffer.h"
#include "usmm/device.h"
#include "usmm/graph_pool.h"
#include "usmm/memory.h"
#include "usmm/pool.h"
#include "usmm/result.h"
#include "usmm/sharing.h"
#include "usmm/stream.h"
#include "usmm/text.h"
#include "usmm/trace.h"
#include "usmm/transfer.h"
#include "usmm/types.h"

#endif  // USMM_USMM_H_
