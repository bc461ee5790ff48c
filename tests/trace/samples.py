from servecheck.vectors.store import golden_folder, load

TOKENIZER = golden_folder("trace") / "assets" / "tokenizer"


def vector(id_):
    return next(each for each in load("trace", "bundles") if each.id == id_)


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
