// A kernel that holds some SMs and does nothing, as NCCL's does while it waits for a peer.
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif
// Returns once all of its blocks are running on the current device. They poll a flag in the GPU's memory or the host's.
void start_waiting_kernel(int blocks, bool polls_host);
void stop_waiting_kernel(void);
#ifdef __cplusplus
}
#endif
