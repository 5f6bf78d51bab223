// Counts the ops that were served and declined. Any counts are printed at exit.
#pragma once

#include "op.h"

void count_op(ggml_op op, refusal reason);
