/* Prints some fields of the message on stdin as JSON, through nothing but the exported header. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "servecheck.h"

#define READ(value) (fread(&(value), sizeof(value), 1, stdin) == 1)

static int frame(void) {
    dspk_header head;
    if (!READ(head) || head.magic != DSPK_MAGIC || head.version != DSPK_WIRE_VERSION) return 1;
    printf("{\"op\": %u, \"seq\": \"%" PRIu64 "\", \"session\": %" PRIu32 ", \"status\": %" PRId32 "}", head.op,
           head.seq, head.session, head.status);
    return 0;
}

static int hello(void) {
    dspk_hello_request body;
    if (!READ(body) || getchar() != EOF) return 1;
    printf("{\"tap_layer_ids\": [");
    for (int i = 0; i < DSPK_MAX_TAPS; i++) printf("%s%" PRIu32, i ? ", " : "", body.tap_layer_ids[i]);
    printf("], \"tp_size\": %" PRIu32 ", \"markov_identity\": \"", body.tp_size);
    for (size_t i = 0; i < sizeof body.markov_identity; i++) printf("%02x", body.markov_identity[i]);
    printf("\"}");
    return 0;
}

static int step(void) {
    dspk_step_header head;
    if (!READ(head)) return 1;
    printf("{\"step_id\": \"%" PRIu64 "\", \"entries\": [", head.step_id);
    for (int i = 0; i < head.n_req; i++) {
        dspk_step_entry entry;
        if (!READ(entry)) return 1;
        printf("%s{\"slot\": %u, \"n_out\": %u, \"first_pos\": \"%" PRId64 "\", \"anchor_token\": %" PRId32 "}",
               i ? ", " : "", entry.slot, entry.n_out, entry.first_pos, entry.anchor_token);
    }
    printf("], \"metas\": [");
    for (int i = 0; i < head.n_req && head.step_flags & DSPK_STEP_FLAG_SAMPLED; i++) {
        pp3q_sample_meta meta;
        if (!READ(meta)) return 1;
        printf("%s{\"seed\": \"%" PRId64 "\", \"mask\": %" PRIu32 "}", i ? ", " : "", meta.seed, meta.mask);
    }
    printf("]}");
    return 0;
}

static int q4rt(void) {
    cache_header head;
    if (!READ(head)) return 1;
    printf("{\"named\": %d, \"layers\": %u, \"experts\": %u, \"top_m\": %u, \"tokens\": %" PRIu32 "}",
           !memcmp(head.magic, CACHE_MAGIC, sizeof head.magic), head.layers, head.experts, head.top_m, head.tokens);
    return 0;
}

int main(int count, char **words) {
    if (count != 2) return 2;
    if (!strcmp(words[1], "frame")) return frame();
    if (!strcmp(words[1], "hello")) return hello();
    return strcmp(words[1], "q4rt") ? step() : q4rt();
}
