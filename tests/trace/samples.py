from servecheck.reference.trace.store.bundle import Bundle
from servecheck.vectors.store import golden_folder, load

TOKENIZER = golden_folder("trace") / "assets" / "tokenizer"


def vector(id_):
    return next(each for each in load("trace", "bundles") if each.id == id_)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def request(length, hash_ids, timestamp=0, output_length=1, **more):
    return {
        "timestamp": timestamp,
        "input_length": length,
        "output_length": output_length,
        "hash_ids": hash_ids,
        **more,
    }


def rows_of(folder, threshold=None):
    bundle = Bundle(folder)
    return list(bundle.rows(bundle.threshold(threshold)))
