/* servecheck.native.traces.blocks: hashes a prompt's blocks into identities, and prints ids in decimal. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#define DIGEST_BYTES 16
#define DIGEST_DIGITS 39 /* of 2^128 - 1 */
#define CHUNK_BYTES 128

/* BLAKE2b, as RFC 7693 specifies it: the initial state, and the order in which each round reads the message's words. */
static const uint64_t IV[8] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
                               0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179};
static const uint8_t SIGMA[10][16] = {
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, {14, 10, 4, 8, 9, 15, 13, 6, 1, 12, 0, 2, 11, 7, 5, 3},
    {11, 8, 12, 0, 5, 2, 15, 13, 10, 14, 3, 6, 7, 1, 9, 4}, {7, 9, 3, 1, 13, 12, 11, 14, 2, 6, 5, 10, 4, 0, 15, 8},
    {9, 0, 5, 7, 2, 4, 10, 15, 14, 1, 11, 12, 6, 8, 3, 13}, {2, 12, 6, 10, 0, 11, 8, 3, 4, 13, 7, 5, 15, 14, 1, 9},
    {12, 5, 1, 15, 14, 13, 4, 10, 0, 7, 6, 3, 9, 2, 8, 11}, {13, 11, 7, 14, 12, 1, 3, 9, 5, 0, 15, 4, 8, 6, 2, 10},
    {6, 15, 14, 9, 11, 3, 0, 8, 12, 2, 13, 7, 1, 4, 10, 5}, {10, 2, 8, 4, 7, 6, 1, 5, 15, 11, 9, 14, 3, 12, 13, 0},
};

static inline uint64_t rotate(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }

static inline void mix(uint64_t *v, int a, int b, int c, int d, uint64_t x, uint64_t y) {
    v[d] = rotate(v[d] ^ (v[a] += v[b] + x), 32);
    v[b] = rotate(v[b] ^ (v[c] += v[d]), 24);
    v[d] = rotate(v[d] ^ (v[a] += v[b] + y), 16);
    v[b] = rotate(v[b] ^ (v[c] += v[d]), 63);
}

static void compress(uint64_t state[8], const uint64_t words[16], uint64_t bytes_so_far, bool is_last) {
    uint64_t v[16];
    for (int i = 0; i < 8; i++) v[i] = state[i], v[i + 8] = IV[i];
    v[12] ^= bytes_so_far;
    if (is_last) v[14] = ~v[14];
#pragma GCC unroll 12
    for (int round = 0; round < 12; round++) {
        const uint8_t *order = SIGMA[round % 10];
#pragma GCC unroll 8
        for (int step = 0; step < 8; step++) { /* the four columns of the 4 x 4 state, then its four diagonals */
            int i = step % 4, shift = step / 4;
            mix(v, i, 4 + (i + shift) % 4, 8 + (i + 2 * shift) % 4, 12 + (i + 3 * shift) % 4, words[order[2 * step]],
                words[order[2 * step + 1]]);
        }
    }
    for (int i = 0; i < 8; i++) state[i] ^= v[i] ^ v[i + 8];
}

/* Writes the BLAKE2b-128 digest of a message that is not empty, and returns an unrelated 64-bit hash of it.
 * The message's buffer must have room to pad it to whole chunks. */
static uint64_t hash_message(uint8_t *message, size_t length, uint8_t *digest) {
    uint64_t state[8], words[16], fingerprint = length;
    memcpy(state, IV, sizeof state);
    state[0] ^= 0x01010000 | DIGEST_BYTES; /* sequential mode, without a key */
    memset(message + length, 0, -length % CHUNK_BYTES);
    for (size_t at = 0; at < length; at += CHUNK_BYTES) {
        memcpy(words, message + at, CHUNK_BYTES);
        for (int i = 0; i < 16; i++) {
            if (PY_BIG_ENDIAN) words[i] = __builtin_bswap64(words[i]);
            fingerprint = rotate((fingerprint ^ words[i]) * 0x9E3779B97F4A7C15, 29);
        }
        compress(state, words, Py_MIN(at + CHUNK_BYTES, length), at + CHUNK_BYTES >= length);
    }
    for (int i = 0; i < DIGEST_BYTES; i++) digest[i] = state[i / 8] >> i % 8 * 8;
    return fingerprint;
}

static PyObject *hash_blocks(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *parent, *head, *data;
    Py_ssize_t parent_bytes, head_bytes, data_bytes, block_bytes;
    if (!PyArg_ParseTuple(arguments, "y#y#y#n", &parent, &parent_bytes, &head, &head_bytes, &data, &data_bytes,
                          &block_bytes))
        return NULL;
    if (block_bytes <= 0 || data_bytes % block_bytes) return PyErr_Format(PyExc_ValueError, "data is not whole blocks");
    Py_ssize_t count = data_bytes / block_bytes;
    uint8_t *message = PyMem_Malloc(parent_bytes + DIGEST_BYTES + head_bytes + (count ? block_bytes : 0) + CHUNK_BYTES);
    PyObject *digests = PyBytes_FromStringAndSize(NULL, count * DIGEST_BYTES);
    PyObject *fingerprints = PyBytes_FromStringAndSize(NULL, count * sizeof(uint64_t));
    bool has_memory = message && digests && fingerprints;
    for (Py_ssize_t i = 0; has_memory && i < count; i++) {
        char *digest = PyBytes_AS_STRING(digests) + i * DIGEST_BYTES;
        memcpy(message, parent, parent_bytes);
        memcpy(message + parent_bytes, head, head_bytes);
        memcpy(message + parent_bytes + head_bytes, data + i * block_bytes, block_bytes);
        uint64_t fingerprint = hash_message(message, parent_bytes + head_bytes + block_bytes, (uint8_t *)digest);
        memcpy(PyBytes_AS_STRING(fingerprints) + i * sizeof fingerprint, &fingerprint, sizeof fingerprint);
        parent = digest, parent_bytes = DIGEST_BYTES;
    }
    PyObject *result = has_memory ? PyTuple_Pack(2, digests, fingerprints) : PyErr_NoMemory();
    PyMem_Free(message);
    Py_XDECREF(digests);
    Py_XDECREF(fingerprints);
    return result;
}

/* Writes a big-endian 128-bit number and a `|`, and returns the end of what it wrote. */
static char *print_digest(char *text, const uint8_t *digest) {
    uint32_t limbs[4] = {0};
    for (int i = 0; i < DIGEST_BYTES; i++) limbs[i / 4] = limbs[i / 4] << 8 | digest[i];
    char digits[45], *end = digits + sizeof digits, *first = end;
    while (first > digits) { /* each division by 10^9 gives nine more digits, from the right */
        uint64_t rest = 0;
        for (int i = 0; i < 4; i++) {
            rest = rest << 32 | limbs[i];
            limbs[i] = rest / 1000000000;
            rest %= 1000000000;
        }
        for (uint32_t part = rest, i = 0; i < 9; i++, part /= 10) *--first = '0' + part % 10;
    }
    while (first < end - 1 && *first == '0') first++;
    memcpy(text, first, end - first);
    text[end - first] = '|';
    return text + (end - first) + 1;
}

/* Turns a buffer of numbers that each end in `|` into a str without the last `|`, and frees it. */
static PyObject *finish(char *text, const char *end) {
    PyObject *result = PyUnicode_DecodeASCII(text, Py_MAX(end - text - 1, 0), NULL);
    PyMem_Free(text);
    return result;
}

static PyObject *join_digests(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const uint8_t *digests;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(arguments, "y#", &digests, &length)) return NULL;
    char *text = PyMem_Calloc(length / DIGEST_BYTES + 1, DIGEST_DIGITS + 1), *end = text;
    if (!text) return PyErr_NoMemory();
    for (Py_ssize_t at = 0; at + DIGEST_BYTES <= length; at += DIGEST_BYTES) end = print_digest(end, digests + at);
    return finish(text, end);
}

static PyObject *join_range(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_ssize_t start, stop;
    if (!PyArg_ParseTuple(arguments, "nn", &start, &stop)) return NULL;
    if (start < 0 || stop < start) return PyErr_Format(PyExc_ValueError, "the range must rise from 0 or more");
    char number[24], *text = PyMem_Calloc(stop - start + 1, snprintf(number, sizeof number, "%zd|", stop)), *end = text;
    if (!text) return PyErr_NoMemory();
    for (int length = 0; start < stop; start++, end += length) {
        /* Nine numbers in ten differ from the one before only in their last digit. */
        if (length && start % 10) number[length - 2]++;
        else length = snprintf(number, sizeof number, "%zd|", start);
        memcpy(end, number, length);
    }
    return finish(text, end);
}

static PyMethodDef methods[] = {
    {"hash_blocks", hash_blocks, METH_VARARGS,
     "Hashes the previous digest, the head and a block, for each block of data. Returns digests and fingerprints."},
    {"join_digests", join_digests, METH_VARARGS, "Each 16 bytes as a big-endian number in decimal, joined by |."},
    {"join_range", join_range, METH_VARARGS, "The numbers of range(start, stop) in decimal, joined by |."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "servecheck.native.traces.blocks",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit_blocks(void) { return PyModuleDef_Init(&definition); }
