"""Has llama.cpp's own converter write a tiny model of each newer family. See scripts/check-gguf."""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "models"))
from gguf_families import NAMES, outputs, tiny_convertible

TOLERANCE = 5e-4


def convert(folder: Path, file: Path) -> Path:
    import conversion
    import gguf
    from gguf_converter import write_tiny_tokenizer

    config = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.get_model_class(config["architectures"][0])
    # These have no layers that guess further tokens.
    kind.no_mtp = kind.supports_mtp_export
    kind._is_tokenizer_xlmroberta = lambda _: False
    model = kind(folder, gguf.LlamaFileType.ALL_F32, file, sentence_transformers_dense_modules=True)
    # The converter takes only the tokenizers of published models.
    model.set_vocab = lambda: write_tiny_tokenizer(model.gguf_writer, folder)
    model.write()
    return file


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("names", nargs="*", default=NAMES)
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.source / "gguf-py"), str(arguments.source)]
    logging.disable(logging.WARNING)
    errors = []
    with tempfile.TemporaryDirectory() as work:
        for name in arguments.names:
            folder = tiny_convertible(name)
            file = convert(folder, Path(work) / f"{name}.gguf")
            errors.append(np.abs(outputs(file) - outputs(folder)).max())
            print(f"{name}: largest difference from the folder {errors[-1]:.1e}")
    return 0 if np.max(errors) < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
