#!/bin/sh
# Installs a build, and uses it as somebody outside the checkout would.
# Usage: check.sh BUILD MODEL EMPTY_FOLDER
# shellcheck disable=SC2046 # pkg-config gives several words
set -eu
source=$(cd "$(dirname "$0")/../.." && pwd)
model=$2
cd "$3"
prefix=$PWD/prefix

fail() {
    echo "check.sh: $1" >&2
    exit 1
}
expect() { [ "$2" = "$3" ] || fail "$1 gave \"$2\", not \"$3\""; }
symbols() { nm --defined-only --extern-only "$@" | awk '$3 !~ /^(_|$)/ { print $3 }' | LC_ALL=C sort; }

cmake --install "$1" --prefix "$prefix" >/dev/null
lib=$(dirname "$(find "$prefix" -name libpliant.a)")
export PKG_CONFIG_PATH="$lib/pkgconfig"

# The libraries define what the headers declare, once, and nothing else.
"$source/scripts/public-symbols.sh" "$prefix"/include/*.h >declared
grep -qx pli_compile declared || fail "no symbols were found in the headers"
symbols -D "$lib/libpliant.so" "$lib/libpliant_lm.so" | diff declared - || fail "shared symbols"
symbols "$lib/libpliant.a" "$lib/libpliant_lm.a" | diff declared - || fail "static symbols"
symbols -D "$lib/libpliant_runtime.so" >runtime
expect "the runtime's own symbols" "$(LC_ALL=C comm -13 declared runtime)" ""
expect "the runtime" "$(grep -x -e pli_compile -e pli_kv_cache_run runtime)" pli_kv_cache_run
strip -o stripped.so "$lib/libpliant_runtime.so"
[ "$(wc -c <stripped.so)" -lt 1250000 ] || fail "the stripped runtime is 1.25 MB or more"

# The first program of the docs.
cc -x c "$1/snippets/write-a-graph/a-first-program.inc" $(pkg-config --cflags --libs pliant-core)
expect "the first program" "$(./a.out | tr '\n' ' ')" "1 0.5 0.25 "

# An exported model, with no compiler, no cache and no libcurl.
cp "$source/examples/deploy.c" "$source"/tests/install/app/* .
wanted=$("$prefix/bin/pliant" generate "$model" --prompt abc --max-tokens 32)
[ -n "$wanted" ] || fail "the model wrote nothing"
"$prefix/bin/pliant" export "$model" --out model.so
cc deploy.c $(pkg-config --cflags --libs pliant) -o deploy
cc deploy.c $(pkg-config --cflags pliant) -o deploy-static \
    -Wl,-Bstatic $(pkg-config --libs pliant) -Wl,-Bdynamic -Wl,--as-needed \
    $(pkg-config --static --libs pliant)
for app in deploy deploy-static; do
    expect $app "$(env -i PATH=/nowhere LD_DEBUG=files LD_DEBUG_OUTPUT=loaded \
        ./$app "$model" model.so abc 2>&1)" "$wanted"
done
if ldd deploy | cat - loaded.* 2>/dev/null | grep -q libcurl; then fail "libcurl was loaded"; fi

# An exported graph, on the runtime alone: as a library through pkg-config, and as source in CMake.
halves="; 1 2 ; 1 2 3 4 ; "
"$prefix/bin/pliant" export halve.txt --out halve.so
cc app.c ./halve.so $(pkg-config --cflags --libs pliant-runtime) -o app
printed=$(./app)
expect "the linked library" "$printed" "$halves"
"$prefix/bin/pliant" export halve.txt --out halve.c --isa portable
cmake -S . -B build -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build build >/dev/null
printed=$(build/app)
expect "the linked source" "$printed" "$halves"

# An exported training step, on the runtime alone and with no compiler.
cc -DEXPORT train.c $(pkg-config --cflags --libs pliant-core) -o export-step
./export-step
cc train.c $(pkg-config --cflags --libs pliant-runtime) -o train
expect "the exported step" "$(env -i PATH=/nowhere ./train)" "16 4 1 "

# MPI is loaded only for a job of several ranks.
if ldd deploy "$prefix/bin/pliant" | grep -q libmpi; then fail "MPI is linked"; fi
