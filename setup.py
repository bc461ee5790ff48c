"""The C extensions. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("native")

setup(
    ext_modules=[
        Extension(
            "servecheck.native.cache",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            # A fused multiply-add changes miss counts, so the spec forbids contraction.
            extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fno-fast-math", "-fvisibility=hidden"],
        ),
        *(
            Extension(
                f"servecheck.native.traces.{source.stem}",
                sources=[str(source)],
                extra_compile_args=["-std=c11", "-O3", "-fvisibility=hidden"],
            )
            for source in sorted(NATIVE.glob("traces/*.c"))
        ),
    ]
)
