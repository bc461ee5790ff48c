/* servecheck.native.cache: checks that a job fits its buffers, and runs it without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "pool.h"

static bool fits(const Py_buffer *buffer, uint64_t count, size_t size) {
    return (uint64_t)buffer->len / size >= count && (uintptr_t)buffer->buf % size == 0;
}

static bool shape_is_valid(const Job *job) {
    return job->tokens && job->layers <= UINT16_MAX && job->experts <= UINT16_MAX && job->top_k &&
           job->top_k <= job->top_m && job->top_m <= job->experts && job->first_layer < job->end_layer &&
           job->end_layer <= job->layers && (unsigned)job->policy <= POLICY_BELADY &&
           (job->capacity ? job->capacity >= job->top_k : job->lambda <= 0) &&
           (job->uses_logits || (job->lambda <= 0 && job->policy != POLICY_INV_ROUTER));
}

static bool keep_is_valid(const Job *job, const Py_buffer *keep) {
    if (!fits(keep, (uint64_t)job->layers * job->experts, sizeof *job->keep)) return false;
    for (size_t at = (size_t)job->first_layer * job->experts; at < (size_t)job->end_layer * job->experts; at++)
        if (job->keep[at] != ABSENT && job->keep[at] >= job->experts) return false;
    return true;
}

static PyObject *run_without_gil(const Job *job) {
    Outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = cache_run(job);
    Py_END_ALLOW_THREADS
    if (outcome.status == STATUS_NO_MEMORY) return PyErr_NoMemory();
    if (outcome.status == STATUS_BAD_RECORD) return Py_BuildValue("II", outcome.token, outcome.layer);
    Py_RETURN_NONE;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"records",     "keep",      "counts", "stop",       "tokens",   "layers",      "experts",
                            "top_m",       "first_layer", "end_layer", "policy", "capacity", "top_k",      "top_j",
                            "warmup",      "window",    "bonus",  "min_spread", "decay",    "near_credit", "rescale_above",
                            "uses_logits", "simd_bits", NULL};
    Py_buffer records, keep, counts, stop;
    Job job;
    int policy, uses_logits;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "y*y*w*w*IIIIIIiIIIIIffdddpI", names, &records, &keep, &counts,
                                     &stop, &job.tokens, &job.layers, &job.experts, &job.top_m, &job.first_layer,
                                     &job.end_layer, &policy, &job.capacity, &job.top_k, &job.top_j, &job.warmup,
                                     &job.window, &job.lambda, &job.min_spread, &job.decay, &job.near_credit,
                                     &job.rescale_above, &uses_logits, &job.simd_bits))
        return NULL;
    job.policy = (Policy)policy;
    job.uses_logits = uses_logits;
    job.records = records.buf;
    job.keep = keep.len ? keep.buf : NULL;
    job.counts = counts.buf;
    job.stop = stop.buf;

    PyObject *result = NULL;
    if (shape_is_valid(&job) && (!job.keep || keep_is_valid(&job, &keep)) && stop.len &&
        (uintptr_t)records.buf % 2 == 0 && (uint64_t)records.len / 4 / job.layers / job.top_m >= job.tokens &&
        fits(&counts, (uint64_t)job.layers * row_length(&job), sizeof *job.counts))
        result = run_without_gil(&job);
    else
        PyErr_SetString(PyExc_ValueError, "the job's shape and buffers do not agree");
    PyBuffer_Release(&records);
    PyBuffer_Release(&keep);
    PyBuffer_Release(&counts);
    PyBuffer_Release(&stop);
    return result;
}

static bool pool_is_valid(const PoolJob *job) {
    uint32_t end = 0;
    for (const uint32_t *prompt = job->prompts; prompt < job->prompts + 2 * (size_t)job->prompt_count; prompt += 2) {
        if (prompt[0] < end || prompt[1] <= prompt[0]) return false;
        end = prompt[1];
    }
    for (uint32_t layer = 0; layer < job->layers; layer++)
        if (!job->sizes[layer]) return false;
    return job->tokens && end <= job->tokens && job->layers <= UINT16_MAX && job->experts && job->experts <= UINT16_MAX &&
           (uint64_t)job->layers * job->experts <= INT32_MAX / 4 && job->top_k <= job->stride &&
           (job->policy == POLICY_LRU || job->policy == POLICY_LFU ||
            (job->policy == POLICY_BELADY && (uint64_t)job->tokens * job->layers < UINT32_MAX));
}

static PyObject *run_pool(PyObject *Py_UNUSED(module), PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"ids",     "prompts", "sizes",  "counts", "stop",   "tokens", "layers",
                            "experts", "top_k",   "stride", "policy", "budget", "shared", NULL};
    Py_buffer ids, prompts, sizes, counts, stop;
    PoolJob job;
    int policy, shared;
    unsigned long long budget;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "y*y*y*w*w*IIIIIiKp", names, &ids, &prompts, &sizes, &counts, &stop,
                                     &job.tokens, &job.layers, &job.experts, &job.top_k, &job.stride, &policy, &budget, &shared))
        return NULL;
    job.ids = ids.buf;
    job.prompts = prompts.buf;
    job.prompt_count = (uint32_t)((size_t)prompts.len / (2 * sizeof *job.prompts));
    job.sizes = sizes.buf;
    job.policy = (Policy)policy;
    job.budget = budget;
    job.shared = shared;
    job.stop = stop.buf;
    job.counts = counts.buf;

    PyObject *result = NULL;
    if (job.layers && job.stride && stop.len && (!prompts.len || fits(&prompts, 0, sizeof *job.prompts)) &&
        fits(&sizes, job.layers, sizeof *job.sizes) && pool_is_valid(&job) && (uintptr_t)ids.buf % 2 == 0 &&
        (uint64_t)ids.len / 2 / job.layers / job.stride >= job.tokens &&
        fits(&counts, (uint64_t)job.layers * POOL_FIELDS, sizeof *job.counts)) {
        Status status;
        Py_BEGIN_ALLOW_THREADS
        status = pool_run(&job);
        Py_END_ALLOW_THREADS
        result = status == STATUS_NO_MEMORY ? PyErr_NoMemory() : Py_NewRef(Py_None);
    } else {
        PyErr_SetString(PyExc_ValueError, "the job's shape and buffers do not agree");
    }
    PyBuffer_Release(&ids);
    PyBuffer_Release(&prompts);
    PyBuffer_Release(&sizes);
    PyBuffer_Release(&counts);
    PyBuffer_Release(&stop);
    return result;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_VARARGS | METH_KEYWORDS, "Replay a range of layers; see cache.pyi."},
    {"run_pool", (PyCFunction)(void (*)(void))run_pool, METH_VARARGS | METH_KEYWORDS, "Replay pools; see cache.pyi."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "servecheck.native.cache", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit_cache(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "SIMD_BITS", cache_simd_bits()) || PyModule_AddIntMacro(module, ABSENT) ||
                   PyModule_AddIntMacro(module, COUNT_FIELDS) || PyModule_AddIntMacro(module, POOL_FIELDS)))
        Py_CLEAR(module);
    return module;
}
