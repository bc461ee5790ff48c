"""The constants of exact prefix traces, and the bytes that a block identity is the hash of."""

from construct import Const, Int8ul, Int16ul, Int32ul, Struct

ROOT = b"FRONTIER_EXACT_TRACE_ROOT"
IMPORT_ROOT = b"SERVECHECK_IMPORTED_TRACE_ROOT"
IDENTITY_BYTES = 16
MAX_BLOCK_SIZE = 65535
NO_PARENT = -1
MAX_PUBLIC_ID_BITS = 512
EARLIEST_DATE = 1_000_000
TIME_TOLERANCE = 0.000001

DEFAULT_SERVED_MODEL_NAME = "qwen3-30b-a3b"
DEFAULT_MAX_MODEL_LEN = 40960
DEFAULT_SOURCE_BLOCK_SIZE = 64
DEFAULT_RUNTIME_BLOCK_SIZE = 16
DEFAULT_BATCH_SIZE = 16
DEFAULT_WINDOW_SECONDS = 600

BLOCK_HEAD = Struct(
    "separator" / Const(0, Int8ul) * "Follows the parent.",
    "count" / Int16ul * "The number of tokens in this block.",
)
BLOCK_TOKEN = Struct("token" / Int32ul * "One token id.")
