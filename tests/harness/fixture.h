// What every test program shares. ATTNKIT_BACKEND and the caps in the environment choose what is tested, and
// SKIPPED_TESTS is a pattern of names to leave out.
#pragma once

#include "os.h"
#include "scenario.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define EACH_FLOAT(type) for (ak_type type = AK_F32; (type) <= AK_BF16; (type)++)

extern ak_context *context;
extern ak_context *checked_context; // on a GPU it also checks the tables of indices
extern arena memory;                // emptied after each test

// Opens the contexts. Where the back end or the capped instruction set is missing, it says so and exits as skipped,
// or as failed if EXPECTED_BACKEND names that back end.
void open_test_context(void);
int close_test_context(void **state);
int empty_memory(void **state);

#define TEST(function) cmocka_unit_test_teardown(function, empty_memory)
#define RUN_TESTS(tests)                                                                                               \
    __extension__({                                                                                                    \
        open_test_context();                                                                                           \
        cmocka_run_group_tests(tests, NULL, close_test_context);                                                       \
    })

// The program's argument `index` as a number, or `absent`.
int int_argument(int argc, char **argv, int index, int absent);
bool on_gpu(void);
bool is_emulated(void);
bool is_hopper(void); // or the emulator acting as it
// The caller destroys these. The second is a GPU's, whose sm_margin leaves so many SMs.
ak_context *context_with_threads(int threads);
ak_context *context_with_sms(int sms);
// The size of the arena's buffer that holds the tensor.
size_t buffer_bytes(const ak_tensor *t);

const char *kernel_for(const ak_attention_args *args);
// Fails the test unless the status is the expected one, and the library's message contains `words`.
void expect_message(ak_status got, ak_status expected, const char *words);
// Makes the call and fails the test unless it succeeds.
void attend(const ak_attention_args *args);
// Makes the call, and compares every row with float64.
void check_scenario(scenario s, uint64_t seed);
