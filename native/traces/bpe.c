/* servecheck.native.traces.bpe: byte-level BPE with the word patterns of GPT-2, Qwen and Llama 3.
 *
 * A text is first cut into pieces, before each space that follows a visible character; no pattern matches across such a
 * cut. Each piece is split into words by the pattern, and each word's bytes are merged into tokens. A piece that this
 * file cannot be sure of (it has a character of unknown class, a byte without a token or a very long word) goes to a
 * Python fallback, which calls the real tokenizer. reference/trace/ingest/byte_level.py explains the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define NONE UINT32_MAX
#define CODE_POINTS 0x110000
#define MAX_WORD_BYTES 1024 /* merging takes time in the square of a word's length */

typedef enum { NOT_ASKED, UNKNOWN, LETTER, NUMBER, SPACE, OTHER } Class;

typedef struct {
    uint32_t left, right, rank, merged;
} Merge;

typedef struct {
    PyObject_HEAD
    uint32_t byte_ids[256];
    Merge *merges; /* a hash table with linear probing, at most half full; an empty slot has the rank NONE */
    size_t mask;
    uint8_t *classes;
    int is_gpt2;
    Py_ssize_t digits;
    PyObject *whole_words, *classify, *fallback;
} Encoder;

/* One call of encode: the text, and the tokens so far as little-endian 32-bit numbers. */
typedef struct {
    const Encoder *encoder;
    int kind;
    const void *data;
    uint8_t *output;
    size_t used, capacity;
} Job;

typedef enum { DONE, NEEDS_FALLBACK, FAILED } Outcome;

static inline Py_UCS4 char_at(const Job *job, Py_ssize_t at) { return PyUnicode_READ(job->kind, job->data, at); }

static inline Class class_at(const Job *job, Py_ssize_t at) { return job->encoder->classes[char_at(job, at)]; }

static inline bool is_line_end(Py_UCS4 c) { return c == '\n' || c == '\r'; }

static Py_ssize_t end_of_run(const Job *job, Py_ssize_t at, Py_ssize_t end, Class class) {
    while (at < end && class_at(job, at) == class) at++;
    return at;
}

/* The length of 's, 't, 're, 've, 'm, 'll or 'd at this place, or 0. Only GPT-2 demands lower case. */
static Py_ssize_t contraction_length(const Job *job, Py_ssize_t at, Py_ssize_t end) {
    if (char_at(job, at) != '\'') return 0;
    Py_UCS4 next[2];
    for (int i = 0; i < 2; i++) {
        next[i] = at + 1 + i < end ? char_at(job, at + 1 + i) : 0;
        if (!job->encoder->is_gpt2 && next[i] >= 'A' && next[i] <= 'Z') next[i] += 'a' - 'A';
    }
    if (next[0] == 's' || next[0] == 't' || next[0] == 'm' || next[0] == 'd') return 2;
    return ((next[0] == 'r' || next[0] == 'v') && next[1] == 'e') || (next[0] == 'l' && next[1] == 'l') ? 3 : 0;
}

/* \s+(?!\S)|\s+ : a run of white space leaves its last character to the word that follows. */
static Py_ssize_t end_of_spaces(const Job *job, Py_ssize_t at, Py_ssize_t end) {
    Py_ssize_t stop = end_of_run(job, at, end, SPACE);
    return stop < end && stop - at > 1 ? stop - 1 : stop;
}

/* ' ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+', then white space. */
static Py_ssize_t end_of_gpt2_word(const Job *job, Py_ssize_t at, Py_ssize_t end) {
    Py_ssize_t first = at + (char_at(job, at) == ' ' && at + 1 < end);
    Class class = class_at(job, first);
    return class == SPACE ? end_of_spaces(job, at, end) : end_of_run(job, first, end, class);
}

/* '[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+', then white space. */
static Py_ssize_t end_of_qwen_word(const Job *job, Py_ssize_t at, Py_ssize_t end) {
    Class class = class_at(job, at), next = at + 1 < end ? class_at(job, at + 1) : UNKNOWN;
    if (class == NUMBER) return end_of_run(job, at, Py_MIN(end, at + job->encoder->digits), NUMBER);
    if (class == LETTER || (next == LETTER && !is_line_end(char_at(job, at))))
        return end_of_run(job, at + 1, end, LETTER);
    if (class == OTHER || (next == OTHER && char_at(job, at) == ' ')) {
        Py_ssize_t stop = end_of_run(job, at + 1, end, OTHER);
        while (stop < end && is_line_end(char_at(job, stop))) stop++;
        return stop;
    }
    for (Py_ssize_t stop = end_of_run(job, at, end, SPACE); stop > at; stop--)
        if (is_line_end(char_at(job, stop - 1))) return stop;
    return end_of_spaces(job, at, end);
}

/* The end of the text that the pattern sees. A Digits step before GPT-2's pattern sets numbers apart from the rest. */
static Py_ssize_t end_of_segment(const Job *job, Py_ssize_t at, Py_ssize_t end) {
    if (!job->encoder->is_gpt2 || !job->encoder->digits) return end;
    if (class_at(job, at) == NUMBER) return end_of_run(job, at, at + Py_MIN(end - at, job->encoder->digits), NUMBER);
    while (at < end && class_at(job, at) != NUMBER) at++;
    return at;
}

static Merge *slot_of(const Encoder *encoder, uint32_t left, uint32_t right) {
    size_t at = (((uint64_t)left << 32 | right) * 0x9E3779B97F4A7C15u) >> 32;
    for (;; at++) {
        Merge *slot = &encoder->merges[at & encoder->mask];
        if (slot->rank == NONE || (slot->left == left && slot->right == right)) return slot;
    }
}

/* Merges the neighbours of the lowest rank, the leftmost first, until none can be merged. Returns the new count. */
static size_t merge_all(const Encoder *encoder, uint32_t *tokens, size_t count) {
    uint32_t ranks[MAX_WORD_BYTES];
    for (size_t i = 0; i + 1 < count; i++) ranks[i] = slot_of(encoder, tokens[i], tokens[i + 1])->rank;
    while (count > 1) {
        uint32_t lowest = NONE;
        for (size_t i = 0; i + 1 < count; i++) lowest = Py_MIN(lowest, ranks[i]);
        if (lowest == NONE) break;
        size_t at = 0;
        while (ranks[at] != lowest) at++;
        tokens[at] = slot_of(encoder, tokens[at], tokens[at + 1])->merged;
        count--;
        memmove(&tokens[at + 1], &tokens[at + 2], (count - at - 1) * sizeof *tokens);
        memmove(&ranks[at], &ranks[at + 1], (count - at - 1) * sizeof *ranks);
        if (at) ranks[at - 1] = slot_of(encoder, tokens[at - 1], tokens[at])->rank;
        if (at + 1 < count) ranks[at] = slot_of(encoder, tokens[at], tokens[at + 1])->rank;
    }
    return count;
}

static bool reserve(Job *job, size_t bytes) {
    if (job->used + bytes <= job->capacity) return true;
    uint8_t *larger = PyMem_Realloc(job->output, job->capacity = 2 * (job->used + bytes));
    if (!larger) return PyErr_NoMemory(), false;
    job->output = larger;
    return true;
}

static size_t put_utf8(uint8_t *bytes, Py_UCS4 c) {
    static const uint8_t first_byte[] = {0, 0x00, 0xC0, 0xE0, 0xF0};
    size_t length = 1 + (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    for (size_t i = length - 1; i; i--, c >>= 6) bytes[i] = 0x80 | (c & 0x3F);
    bytes[0] = first_byte[length] | c;
    return length;
}

static Outcome encode_word(Job *job, Py_ssize_t at, Py_ssize_t end) {
    const Encoder *encoder = job->encoder;
    uint8_t bytes[MAX_WORD_BYTES + 4];
    uint32_t tokens[MAX_WORD_BYTES];
    size_t count = 0;
    for (; at < end; at++)
        if ((count += put_utf8(bytes + count, char_at(job, at))) > MAX_WORD_BYTES) return NEEDS_FALLBACK;
    PyObject *whole = NULL;
    if (PyDict_GET_SIZE(encoder->whole_words)) {
        PyObject *word = PyBytes_FromStringAndSize((char *)bytes, count);
        if (!word) return FAILED;
        whole = PyDict_GetItemWithError(encoder->whole_words, word);
        Py_DECREF(word);
        if (whole) tokens[0] = PyLong_AsUnsignedLong(whole);
        if (PyErr_Occurred()) return FAILED;
    }
    for (size_t i = 0; !whole && i < count; i++)
        if ((tokens[i] = encoder->byte_ids[bytes[i]]) == NONE) return NEEDS_FALLBACK;
    count = whole ? 1 : merge_all(encoder, tokens, count);
    if (!reserve(job, 4 * count)) return FAILED;
    for (size_t i = 0; i < count; i++)
        for (int shift = 0; shift < 32; shift += 8) job->output[job->used++] = tokens[i] >> shift;
    return DONE;
}

static Outcome encode_piece(Job *job, Py_ssize_t at, Py_ssize_t end) {
    while (at < end) {
        for (Py_ssize_t limit = end_of_segment(job, at, end), stop; at < limit; at = stop) {
            stop = at + contraction_length(job, at, limit);
            if (stop == at) stop = (job->encoder->is_gpt2 ? end_of_gpt2_word : end_of_qwen_word)(job, at, limit);
            Outcome outcome = encode_word(job, at, stop);
            if (outcome != DONE) return outcome;
        }
    }
    return DONE;
}

static Outcome encode_by_fallback(Job *job, PyObject *text, Py_ssize_t at, Py_ssize_t end) {
    PyObject *tokens = PyObject_CallFunction(job->encoder->fallback, "N", PyUnicode_Substring(text, at, end));
    char *bytes;
    Py_ssize_t length;
    bool fits = tokens && PyBytes_AsStringAndSize(tokens, &bytes, &length) == 0 && reserve(job, length);
    if (fits && length) memcpy(job->output + job->used, bytes, length), job->used += length;
    Py_XDECREF(tokens);
    return fits ? DONE : FAILED;
}

/* Asks Python for the class of a character that has not been met before. */
static bool learn_class(const Encoder *encoder, Py_UCS4 c) {
    PyObject *answer = PyObject_CallFunction(encoder->classify, "C", (int)c);
    if (!answer) return false;
    long class = PyLong_AsLong(answer);
    Py_DECREF(answer);
    encoder->classes[c] = class >= LETTER && class <= OTHER ? class : UNKNOWN;
    return !PyErr_Occurred();
}

/* U+180E was white space before Unicode 6.3, and may still be for the real tokenizer. */
static bool is_visible(Py_UCS4 c) { return !Py_UNICODE_ISSPACE(c) && c != 0x180E; }

static bool encode_text(Job *job, PyObject *text) {
    for (Py_ssize_t at = 0, end = 0, length = PyUnicode_GET_LENGTH(text); at < length; at = end) {
        bool is_known = true;
        do {
            if (class_at(job, end) == NOT_ASKED && !learn_class(job->encoder, char_at(job, end))) return false;
            is_known &= class_at(job, end++) != UNKNOWN;
        } while (end < length && !(char_at(job, end) == ' ' && is_visible(char_at(job, end - 1))));
        size_t before = job->used;
        Outcome outcome = is_known ? encode_piece(job, at, end) : NEEDS_FALLBACK;
        if (outcome == NEEDS_FALLBACK) job->used = before, outcome = encode_by_fallback(job, text, at, end);
        if (outcome == FAILED) return false;
    }
    return true;
}

static PyObject *encode(PyObject *self, PyObject *text) {
    if (!PyUnicode_Check(text)) return PyErr_Format(PyExc_TypeError, "the text must be a str");
    Job job = {.encoder = (Encoder *)self, .kind = PyUnicode_KIND(text), .data = PyUnicode_DATA(text)};
    PyObject *tokens = encode_text(&job, text) ? PyBytes_FromStringAndSize((char *)job.output, job.used) : NULL;
    PyMem_Free(job.output);
    return tokens;
}

static bool fill_tables(Encoder *encoder, const Py_buffer *byte_ids, const Py_buffer *merges) {
    uint32_t triple[3];
    size_t count = merges->len / sizeof triple, slots = 2;
    if (byte_ids->len != sizeof encoder->byte_ids || merges->len % sizeof triple || count >= NONE ||
        encoder->digits < !encoder->is_gpt2 || (!encoder->is_gpt2 && encoder->digits > MAX_WORD_BYTES))
        return PyErr_Format(PyExc_ValueError, "byte_ids, merges or digits has a wrong size"), false;
    memcpy(encoder->byte_ids, byte_ids->buf, sizeof encoder->byte_ids);
    while (slots < 2 * count) slots *= 2;
    encoder->mask = slots - 1;
    encoder->merges = PyMem_New(Merge, slots);
    encoder->classes = PyMem_Calloc(CODE_POINTS, 1);
    if (!encoder->merges || !encoder->classes) return PyErr_NoMemory(), false;
    memset(encoder->merges, 0xFF, slots * sizeof(Merge));
    for (uint32_t rank = 0; rank < count; rank++) {
        memcpy(triple, (const char *)merges->buf + rank * sizeof triple, sizeof triple);
        *slot_of(encoder, triple[0], triple[1]) = (Merge){triple[0], triple[1], rank, triple[2]};
    }
    return true;
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"byte_ids", "merges", "whole_words", "is_gpt2", "digits", "classify", "fallback", NULL};
    Py_buffer byte_ids, merges;
    PyObject *whole_words, *classify, *fallback;
    int is_gpt2;
    Py_ssize_t digits;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "y*y*O!pnOO", names, &byte_ids, &merges, &PyDict_Type,
                                     &whole_words, &is_gpt2, &digits, &classify, &fallback))
        return NULL;
    Encoder *encoder = (Encoder *)type->tp_alloc(type, 0);
    if (encoder) {
        encoder->is_gpt2 = is_gpt2;
        encoder->digits = digits;
        encoder->whole_words = Py_NewRef(whole_words);
        encoder->classify = Py_NewRef(classify);
        encoder->fallback = Py_NewRef(fallback);
        if (!fill_tables(encoder, &byte_ids, &merges)) Py_CLEAR(encoder);
    }
    PyBuffer_Release(&byte_ids);
    PyBuffer_Release(&merges);
    return (PyObject *)encoder;
}

static void destroy(PyObject *self) {
    Encoder *encoder = (Encoder *)self;
    PyMem_Free(encoder->merges);
    PyMem_Free(encoder->classes);
    Py_XDECREF(encoder->whole_words);
    Py_XDECREF(encoder->classify);
    Py_XDECREF(encoder->fallback);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"encode", encode, METH_O, "The tokens of a text without added tokens, as little-endian 32-bit numbers."},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject EncoderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "servecheck.native.traces.bpe.Encoder",
    .tp_basicsize = sizeof(Encoder),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_methods = methods,
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "servecheck.native.traces.bpe", .m_size = -1};

PyMODINIT_FUNC PyInit_bpe(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &EncoderType) < 0) Py_CLEAR(module);
    return module;
}
