/* LFU for a pool, on a min-heap. A hit only makes an expert less evictable, so its heap entry is not updated until it
 * reaches the top. Most newly loaded experts rank below everything in the heap and are evicted again at once, so they
 * go into a short sorted list instead, which is cheaper. */
#include <stdlib.h>
#include <string.h>

#include "batches.h"

#define SHORT_LIST 32u

typedef struct {
    uint64_t time;
    uint32_t uses, key;
} Entry;

typedef struct {
    uint64_t time;
    uint32_t uses;
    uint16_t layer;
    bool cached;
} Expert;

/* Each cached expert has one entry, in the heap or in the list. */
typedef struct {
    Entry *heap, list[SHORT_LIST]; /* the list is sorted with its lowest entry last */
    size_t heaped, listed;
} Queue;

static inline bool lower(Entry a, Entry b) { return a.uses < (uint64_t)b.uses + (a.time < b.time); }

static inline void sift_up(Entry *heap, size_t at, Entry entry) {
    for (; at && lower(entry, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = entry;
}

static inline void put(Queue *queue, Entry entry) {
    if (queue->heaped && lower(queue->heap[0], entry)) {
        sift_up(queue->heap, queue->heaped++, entry);
        return;
    }
    if (queue->listed == SHORT_LIST) {
        sift_up(queue->heap, queue->heaped++, queue->list[0]);
        memmove(queue->list, queue->list + 1, --queue->listed * sizeof entry);
    }
    size_t at = queue->listed++;
    for (; at && lower(queue->list[at - 1], entry); at--) queue->list[at] = queue->list[at - 1];
    queue->list[at] = entry;
}

static inline Entry take_lowest(Queue *queue) {
    Entry *heap = queue->heap;
    if (queue->listed && (!queue->heaped || lower(queue->list[queue->listed - 1], heap[0]))) return queue->list[--queue->listed];
    Entry lowest = heap[0];
    size_t last = --queue->heaped, at = 0;
    for (size_t child = 1; child < last; at = child, child = 2 * child + 1) {
        child += lower(heap[child + 1], heap[child]) & (child + 1 < last);
        heap[at] = heap[child];
    }
    sift_up(heap, at, heap[last]);
    return lowest;
}

bool pool_lfu(Batches batches) {
    const PoolJob *job = batches.job;
    const uint64_t *sizes = job->sizes + batches.first_layer;
    Expert *experts = calloc(pool_experts(&batches), sizeof *experts);
    Queue queue = {.heap = calloc(pool_experts(&batches), sizeof *queue.heap)};
    uint32_t *spared = calloc(job->experts + 1, sizeof *spared); /* this batch's experts that are not in the queue */
    bool enough = experts && queue.heap && spared;
    uint64_t used = 0, time = 0;
    while (enough && next_batch(&batches)) {
        uint64_t before = time;
        uint32_t waiting = 0, first = (uint32_t)first_key(&batches);
        for (size_t each = 0; each < batches.count; each++) {
            Expert *expert = experts + (spared[waiting] = first + batches.ids[each]);
            waiting += !expert->cached;
            *expert = (Expert){++time, expert->uses + 1, (uint16_t)batches.layer, true};
        }
        count_batch(&batches, batches.count - waiting);
        used += waiting * batches.size;
        while (used > job->budget && queue.heaped + queue.listed) {
            Entry entry = take_lowest(&queue);
            Expert *expert = experts + entry.key;
            if (expert->time == entry.time) {
                expert->cached = false;
                used -= sizes[expert->layer];
            } else if (expert->time > before) {
                spared[waiting++] = entry.key;
            } else {
                put(&queue, (Entry){expert->time, expert->uses, entry.key});
            }
        }
        update_peak(&batches, used);
        for (uint32_t *key = spared; key < spared + waiting; key++) put(&queue, (Entry){experts[*key].time, experts[*key].uses, *key});
    }
    free(experts);
    free(queue.heap);
    free(spared);
    return enough;
}
