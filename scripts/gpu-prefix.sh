#!/usr/bin/env bash
# Copies the libraries that `make gpu-check` links to a folder, for a machine that lacks them and
# has no network. Usage: gpu-prefix.sh FOLDER
set -euo pipefail

mkdir -p "$1/include" "$1/lib"
# A row is a package, its library and its headers. libcurl is opened only for a download.
while read -r package name patterns; do
    # Not every package's pkg-config file names its folders.
    headers=$(pkg-config --variable=includedir "$package")
    libraries=$(dirname "$("${CC:-cc}" -print-file-name="lib$name.so")")
    for pattern in $patterns; do
        # shellcheck disable=SC2086 # the pattern is a glob
        cp -RL "${headers:-/usr/include}"/$pattern "$1/include"
    done
    [[ $name == curl ]] || cp -L "$libraries/lib$name".so* "$1/lib"
done <<'TABLE'
libxxhash   xxhash   xxh*.h
jansson     jansson  jansson*.h
cmocka      cmocka   cmocka*.h
libpcre2-8  pcre2-8  pcre2.h
libutf8proc utf8proc utf8proc.h
nettle      nettle   nettle
zlib        z        zlib.h zconf.h
libzstd     zstd     zstd*.h
libcurl     curl     curl
TABLE
