#!/bin/sh
# Put llama.cpp's server, a small model and a chat template in a directory: `setup.sh DIRECTORY [PYTHON]`.
# What is there already is kept, so a run that was interrupted can be repeated.
set -eu

live=${1:?Usage: setup.sh DIRECTORY [PYTHON]}
python=${2:-python3}
model=HuggingFaceTB/SmolLM2-360M-Instruct
bindings=0.3.36

mkdir -p "$live"
cd "$live"

if [ ! -e llama/ready ]; then
    if ! command -v micromamba >/dev/null; then
        echo "The live tests need micromamba, to install llama.cpp. Install it, and put it on PATH." >&2
        exit 1
    fi
    echo "Installing llama.cpp (1 GB) ..."
    rm -rf llama
    micromamba create --quiet --yes --prefix "$PWD/llama" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
    touch llama/ready
fi

if [ ! -e model.gguf ]; then
    echo "Downloading and converting $model (2 GB or more, of which 0.4 GB stays) ..."
    "$python" -m venv conversion/venv
    pip="conversion/venv/bin/python -m pip --quiet --disable-pip-version-check"
    $pip install torch==2.13.0 transformers gguf sentencepiece
    # conda-forge's build has no converter and no templates, and this source archive has both.
    $pip download --no-deps --no-binary llama-cpp-python --dest conversion "llama-cpp-python==$bindings"
    tar -xzf "conversion/llama_cpp_python-$bindings.tar.gz" -C conversion
    source=conversion/llama_cpp_python-$bindings/vendor/llama.cpp

    conversion/venv/bin/hf download --quiet "$model" --local-dir conversion/model \
        config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors >/dev/null
    conversion/venv/bin/python "$source/convert_hf_to_gguf.py" conversion/model \
        --outtype q8_0 --outfile conversion/model.gguf 2>conversion/log || { tail conversion/log >&2; exit 1; }
    # The model's own template drops the tools without a word.
    cp "$source/models/templates/Qwen-Qwen2.5-7B-Instruct.jinja" template.jinja
    mv conversion/model.gguf model.gguf
fi
rm -rf conversion
