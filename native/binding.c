/* servecheck.native.cache: checks that a job fits its buffers, and runs it without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cache.h"

static bool fits(const Py_buffer *buffer, uint64_t count, size_t size) {
    return (uint64_t)buffer->len / size >= count && (uintptr_t)buffer->buf % size == 0;
}

static bool shape_is_sound(const Job *job) {
    return job->tokens && job->layers <= UINT16_MAX && job->experts <= UINT16_MAX && job->top_k &&
           job->top_k <= job->top_m && job->top_m <= job->experts && job->first_layer < job->end_layer &&
           job->end_layer <= job->layers && (unsigned)job->policy <= POLICY_BELADY &&
           (job->capacity ? job->capacity >= job->top_k : job->lambda <= 0) &&
           (job->uses_logits || (job->lambda <= 0 && job->policy != POLICY_INV_ROUTER));
}

static bool keep_is_sound(const Job *job, const Py_buffer *keep) {
    if (!fits(keep, (uint64_t)job->layers * job->experts, sizeof *job->keep)) return false;
    for (size_t at = (size_t)job->first_layer * job->experts; at < (size_t)job->end_layer * job->experts; at++)
        if (job->keep[at] != ABSENT && job->keep[at] >= job->experts) return false;
    return true;
}

static PyObject *result_of(const Job *job) {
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
                            "uses_logits", "portable",  NULL};
    Py_buffer records, keep, counts, stop;
    Job job;
    int policy, uses_logits, portable;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "y*y*w*w*IIIIIIiIIIIIffdddpp", names, &records, &keep, &counts,
                                     &stop, &job.tokens, &job.layers, &job.experts, &job.top_m, &job.first_layer,
                                     &job.end_layer, &policy, &job.capacity, &job.top_k, &job.top_j, &job.warmup,
                                     &job.window, &job.lambda, &job.min_spread, &job.decay, &job.near_credit,
                                     &job.rescale_above, &uses_logits, &portable))
        return NULL;
    job.policy = (Policy)policy;
    job.uses_logits = uses_logits;
    job.portable = portable;
    job.records = records.buf;
    job.keep = keep.len ? keep.buf : NULL;
    job.counts = counts.buf;
    job.stop = stop.buf;

    PyObject *result = NULL;
    if (shape_is_sound(&job) && (!job.keep || keep_is_sound(&job, &keep)) && stop.len &&
        (uintptr_t)records.buf % 2 == 0 && (uint64_t)records.len / 4 / job.layers / job.top_m >= job.tokens &&
        fits(&counts, (uint64_t)job.layers * row_length(&job), sizeof *job.counts))
        result = result_of(&job);
    else
        PyErr_SetString(PyExc_ValueError, "the job's shape and buffers do not agree");
    PyBuffer_Release(&records);
    PyBuffer_Release(&keep);
    PyBuffer_Release(&counts);
    PyBuffer_Release(&stop);
    return result;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run, METH_VARARGS | METH_KEYWORDS, "Replay a range of layers; see cache.pyi."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "servecheck.native.cache", .m_size = -1,
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit_cache(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "SIMD", cache_simd()) || PyModule_AddIntMacro(module, ABSENT) ||
                   PyModule_AddIntMacro(module, COUNT_FIELDS)))
        Py_CLEAR(module);
    return module;
}
