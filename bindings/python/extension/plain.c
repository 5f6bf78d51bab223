// The two passes of a plain attention call: each stores the arguments, makes the results and calls the library.
//
// attnkit/torch/_plain.py is the only caller, and says what is plain. Nothing here words an error: a call that is not
// plain, or that the library refuses, returns None and takes the general path.
#include "call.h"
#include "new_tensor.h"

// ---- What _plain.py passes ----

enum { PLAN_TARGET, PLAN_FORWARD, PLAN_BACKWARD, PLAN_ALLOCATOR, PLAN_READY, PLAN_READ, PLAN_REQUIRES_GRAD };
enum { HEAD_MAJOR = 1, AS_SDPA = 2, WITHOUT_GQA = 4, GRAD_ENABLED = 8, MAY_RECORD = 16, WITH_LSE = 32 };

enum { BATCH_AXIS, TOKEN_AXIS, HEAD_AXIS, CHANNEL_AXIS, PADDED_RANK };
enum { MAX_NEW_TENSORS = 4 }; // dq, dk, dv and a workspace

typedef struct plain_call {
    call_state base;
    ak_attention_args *args; // in base.bytes
    PyObject *plan;
    long long form;
    // In a call that autograd records, dicts of the options' arguments that are tensors, and of the others. Else NULL.
    PyObject *tables;
    PyObject *constants;
    int new_count;
    PyObject *new_tensors[MAX_NEW_TENSORS]; // the results, and then any workspace; lse may be a bytearray
} plain_call;

static void begin_plain_call(plain_call *call, PyObject *plan, int entry, PyObject *stream, PyObject *form) {
    begin_call(&call->base, PyTuple_GetItem(plan, entry), PyTuple_GetItem(plan, PLAN_TARGET));
    call->args = (ak_attention_args *)call->base.bytes;
    call->args->stream = PyLong_AsVoidPtr(stream);
    call->plan = plan;
    call->form = PyLong_AsLongLong(form);
    call->tables = NULL;
    call->constants = NULL;
    call->new_count = 0;
}

// What Python gets: `result`, or None if there is neither that nor an exception.
static PyObject *end_plain_call(plain_call *call, PyObject *result) {
    Py_DecRef(call->tables);
    Py_DecRef(call->constants);
    for (int n = 0; n < call->new_count; n++) Py_DecRef(call->new_tensors[n]);
    return result || PyErr_Occurred() ? result : Py_BuildValue("");
}

static void swap_tokens_and_heads(ak_tensor *tensor) {
    ak_tensor before = *tensor;
    tensor->shape[TOKEN_AXIS] = before.shape[HEAD_AXIS];
    tensor->shape[HEAD_AXIS] = before.shape[TOKEN_AXIS];
    tensor->stride[TOKEN_AXIS] = before.stride[HEAD_AXIS];
    tensor->stride[HEAD_AXIS] = before.stride[TOKEN_AXIS];
}

static int64_t last_extent(const ak_tensor *tensor) { return tensor->shape[tensor->rank - 1]; }

static bool has_one_type(const ak_attention_args *args) {
    return args->k.type == args->q.type && args->v.type == args->q.type;
}

// ---- Arguments. Each `store_` function is false if the call is not plain. ----

static bool needs_gradient(const plain_call *call, PyObject *tensor) {
    if (!(call->form & GRAD_ENABLED)) return false;
    PyObject *requires_grad = PyObject_GetAttr(tensor, PyTuple_GetItem(call->plan, PLAN_REQUIRES_GRAD));
    bool is_required = !requires_grad || !Py_IsFalse(requires_grad);
    Py_DecRef(requires_grad);
    return is_required;
}

static bool store_tensor(plain_call *call, ak_tensor *field, PyObject *value) {
    field_place place = {
        .storage = STORE_TENSOR,
        .has_offset = NO_OFFSET,
        .pointer_offset = NO_OFFSET,
        .types = ~0,
        .has_dense_rows = true,
    };
    return store_value(&call->base.target, (char *)field, &place, value);
}

static bool store_input(plain_call *call, ak_tensor *field, PyObject *value) {
    if (!store_tensor(call, field, value)) return false;
    if (call->form & HEAD_MAJOR && field->rank == PADDED_RANK) swap_tokens_and_heads(field);
    return true;
}

static bool store_inputs(plain_call *call, PyObject *q, PyObject *k, PyObject *v) {
    ak_attention_args *args = call->args;
    if (!store_input(call, &args->q, q) || args->q.rank != PADDED_RANK) return false;
    if (args->q.type != AK_F32 && args->q.type != AK_F16 && args->q.type != AK_BF16) return false;
    if (!store_input(call, &args->k, k) || !store_input(call, &args->v, v)) return false;

    // The library takes these, and PyTorch does not.
    if (call->form & AS_SDPA && !has_one_type(args)) return false;
    if (call->form & WITHOUT_GQA && args->k.shape[HEAD_AXIS] != args->q.shape[HEAD_AXIS]) return false;

    if (!needs_gradient(call, q) && !needs_gradient(call, k) && !needs_gradient(call, v)) return true;
    if (!(call->form & MAY_RECORD) || PyErr_Occurred()) return false;
    if (last_extent(&args->q) > AK_MAX_BACKWARD_SIZE || last_extent(&args->v) > AK_MAX_BACKWARD_SIZE) return false;
    call->tables = PyDict_New();
    call->constants = PyDict_New();
    return call->tables && call->constants;
}

static bool store_argument(plain_call *call, PyObject *name, PyObject *value) {
    PyObject *field = field_named(&call->base, name);
    if (!field) return false;
    field_place place = place_of(field);
    if (!store_value(&call->base.target, call->base.bytes, &place, value)) return false;
    bool is_tensor = place.storage == STORE_TENSOR;
    if (is_tensor && needs_gradient(call, value)) return false;
    return !call->tables || PyDict_SetItem(is_tensor ? call->tables : call->constants, name, value) == 0;
}

static bool store_each(plain_call *call, PyObject *dict, bool (*store)(plain_call *, PyObject *, PyObject *)) {
    Py_ssize_t position = 0;
    PyObject *name;
    PyObject *value;
    while (PyDict_Next(dict, &position, &name, &value)) {
        if (!store(call, name, value)) return false;
    }
    return true;
}

static bool store_option(plain_call *call, PyObject *name, PyObject *value) {
    PyObject *ready_class = PyDict_GetItem(PyTuple_GetItem(call->plan, PLAN_READY), name);
    if (!ready_class) return false;
    if (Py_IsNone(value)) return true;
    PyObject *class = PyObject_Type(value);
    bool is_ready = class == ready_class;
    Py_DecRef(class);
    if (is_ready) return store_argument(call, name, value);

    // Python reads the option, into a dict of the arguments that it stands for.
    PyObject *arguments = PyObject_CallFunctionObjArgs(PyTuple_GetItem(call->plan, PLAN_READ), name, value, NULL);
    bool is_plain = arguments && !Py_IsNone(arguments) && store_each(call, arguments, store_argument);
    Py_DecRef(arguments);
    return is_plain;
}

// ---- New tensors. Each function is false after an exception. ----

static bool add_tensor(plain_call *call, ak_tensor *view) {
    PyObject *tensor = new_tensor(&call->base.target, PyTuple_GetItem(call->plan, PLAN_ALLOCATOR), view);
    if (tensor) call->new_tensors[call->new_count++] = tensor;
    return tensor;
}

static bool add_dense_tensor(plain_call *call, ak_tensor *view, ak_tensor type_and_shape) {
    *view = type_and_shape;
    set_dense_strides(view);
    return add_tensor(call, view);
}

// Python sees it as [B, H, S, D]. As in SDPA, it is contiguous if `model` is, and otherwise its memory is [B, S, H, D].
static bool add_head_major_tensor(plain_call *call, ak_tensor *view, ak_tensor type_and_shape, ak_tensor model) {
    swap_tokens_and_heads(&model);
    *view = type_and_shape;
    set_dense_strides(view);
    swap_tokens_and_heads(view);
    if (is_contiguous(&model)) set_dense_strides(view);
    bool is_added = add_tensor(call, view);
    swap_tokens_and_heads(view);
    return is_added;
}

static bool add_out(plain_call *call) {
    ak_attention_args *args = call->args;
    ak_tensor out = args->q;
    out.shape[CHANNEL_AXIS] = last_extent(&args->v);
    if (call->form & AS_SDPA) return add_head_major_tensor(call, &args->out, out, args->q);
    return add_dense_tensor(call, &args->out, out);
}

static bool add_gradient(plain_call *call, ak_tensor *gradient, ak_tensor input) {
    if (call->form & HEAD_MAJOR) return add_head_major_tensor(call, gradient, input, input);
    return add_dense_tensor(call, gradient, input);
}

// Sets all of lse but its address, and returns its bytes.
static int64_t describe_lse(ak_attention_args *args) {
    const int64_t *shape = args->q.shape;
    ak_tensor *lse = &args->lse;
    *lse = (ak_tensor){.type = AK_F32, .rank = 3, .shape = {shape[BATCH_AXIS], shape[TOKEN_AXIS], shape[HEAD_AXIS]}};
    set_dense_strides(lse);
    return lse->shape[BATCH_AXIS] * lse->stride[BATCH_AXIS];
}

// On the CPU, an lse that only the backward pass reads is a bytearray. A tensor would add a tenth to a tiny call.
static bool saves_bytes(const plain_call *call) { return call->base.target.device < 0; }

// It follows out, which is at least half as large, so its size does not overflow.
static bool add_lse(plain_call *call) {
    int64_t size = describe_lse(call->args);
    if (!call->tables || !saves_bytes(call)) return add_tensor(call, &call->args->lse);
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, size);
    if (!bytes) return false;
    call->new_tensors[call->new_count++] = bytes;
    call->args->lse.data = PyByteArray_AsString(bytes);
    return true;
}

// PyTorch's allocator knows about its streams and graphs.
static bool add_workspace(call_state *base, uint64_t bytes) {
    plain_call *call = (plain_call *)base;
    ak_tensor view = {.type = AK_BOOL, .rank = 1, .shape = {(int64_t)bytes}, .stride = {1}};
    if (!add_tensor(call, &view)) return false;
    call->args->workspace = view.data;
    call->args->workspace_size = bytes;
    return true;
}

// ---- The forward pass ----

static PyObject *run_forward(plain_call *call, PyObject *form) {
    bool is_recorded = call->tables;
    bool has_lse = is_recorded || call->form & WITH_LSE;
    if (!add_out(call) || (has_lse && !add_lse(call))) return NULL;
    if (run_call(&call->base, add_workspace) != AK_OK) return NULL;
    PyObject *out = call->new_tensors[0];
    if (is_recorded) return PyTuple_Pack(5, out, call->new_tensors[1], call->tables, call->constants, form);
    if (has_lse) return PyTuple_Pack(2, out, call->new_tensors[1]);
    Py_IncRef(out);
    return out;
}

// attend(plan, stream, q, k, v, options, form) returns out, (out, lse) or None.
// For autograd it returns (out, lse, tables, constants, form).
static PyObject *attend(PyObject *self, PyObject *const *parameters, Py_ssize_t count) {
    enum { PLAN, STREAM, Q, K, V, OPTIONS, FORM };
    plain_call call;
    begin_plain_call(&call, parameters[PLAN], PLAN_FORWARD, parameters[STREAM], parameters[FORM]);
    bool is_plain = store_inputs(&call, parameters[Q], parameters[K], parameters[V]) &&
                    store_each(&call, parameters[OPTIONS], store_option);
    return end_plain_call(&call, is_plain ? run_forward(&call, parameters[FORM]) : NULL);
}

EXPORT_FUNCTION(attend)

// ---- The backward pass ----

static bool store_lse(plain_call *call, PyObject *lse) {
    if (!saves_bytes(call)) return store_tensor(call, &call->args->lse, lse);
    if (describe_lse(call->args) != PyByteArray_Size(lse)) return false;
    call->args->lse.data = PyByteArray_AsString(lse);
    return true;
}

static PyObject *run_backward(plain_call *call, PyObject *lse) {
    ak_attention_args *args = call->args;
    ak_gradient_args *gradients = (ak_gradient_args *)args->gradients; // storing dout pointed it into the call's bytes
    // Packed keys need zeroed gradients, and a cache needs another type.
    if (args->k.rank != PADDED_RANK || !has_one_type(args)) return NULL;
    if (call->form & HEAD_MAJOR) {
        swap_tokens_and_heads(&args->q);
        swap_tokens_and_heads(&args->k);
        swap_tokens_and_heads(&args->v);
    }
    if (call->form & AS_SDPA) {
        swap_tokens_and_heads(&args->out);
        swap_tokens_and_heads(&gradients->dout);
    }
    if (!add_gradient(call, &gradients->dq, args->q)) return NULL;
    if (!add_gradient(call, &gradients->dk, args->k)) return NULL;
    if (!add_gradient(call, &gradients->dv, args->v)) return NULL;
    if (!store_lse(call, lse)) return NULL;
    if (run_call(&call->base, add_workspace) != AK_OK) return NULL;
    return PyTuple_Pack(3, call->new_tensors[0], call->new_tensors[1], call->new_tensors[2]);
}

// attend_backward(plan, stream, arguments, lse, form) returns (dq, dk, dv) or None.
static PyObject *attend_backward(PyObject *self, PyObject *const *parameters, Py_ssize_t count) {
    enum { PLAN, STREAM, ARGUMENTS, LSE, FORM };
    plain_call call;
    begin_plain_call(&call, parameters[PLAN], PLAN_BACKWARD, parameters[STREAM], parameters[FORM]);
    bool is_plain = store_each(&call, parameters[ARGUMENTS], store_argument);
    return end_plain_call(&call, is_plain ? run_backward(&call, parameters[LSE]) : NULL);
}

EXPORT_FUNCTION(attend_backward)
