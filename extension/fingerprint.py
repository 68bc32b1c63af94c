"""Prints a hash of everything that the built assets are made from. The bundles' own hashes depend on the build path."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = ("build.mjs", "package.json", "package-lock.json", "tsconfig.json", "src/**/*.ts", "style/*.css")


def fingerprint() -> str:
    names = sorted(path.relative_to(FOLDER).as_posix() for pattern in SOURCES for path in FOLDER.glob(pattern))
    texts = (f"{name}\0{(FOLDER / name).read_text(encoding='utf-8')}\0" for name in names)
    return hashlib.sha256("".join(texts).encode()).hexdigest()


if __name__ == "__main__":
    print(fingerprint())
