from array import array

SIMD_BITS: int
ABSENT: int
COUNT_FIELDS: int
POOL_FIELDS: int

# Adds to the rows of `counts` for layers [first_layer, end_layer). Returns the token and layer of the first bad
# record among them, if there is one. cache.h explains the arguments.
def run(
    *,
    records: memoryview,
    keep: array[int],
    counts: array[int],
    stop: bytearray,
    tokens: int,
    layers: int,
    experts: int,
    top_m: int,
    first_layer: int,
    end_layer: int,
    policy: int,
    capacity: int,
    top_k: int,
    top_j: int,
    warmup: int,
    window: int,
    bonus: float,
    min_spread: float,
    decay: float,
    near_credit: float,
    rescale_above: float,
    uses_logits: bool,
    simd_bits: int,
) -> tuple[int, int] | None: ...

# Adds to each layer's row of `counts`. pool.h explains the arguments.
def run_pool(
    *,
    ids: memoryview,
    prompts: array[int],
    sizes: array[int],
    counts: array[int],
    stop: bytearray,
    tokens: int,
    layers: int,
    experts: int,
    top_k: int,
    stride: int,
    policy: int,
    budget: int,
    shared: bool,
) -> None: ...
