#!/bin/sh
# Installs the system packages that are missing for some jobs, and is silent when none is.
# Usage: install-packages.sh [build] [test] [ccache] [mpi] [sanitize] [fuzz] [lint] [python] [wheel] [browser]
#        [bench] [arm64]
set -eu

# job | name | check | apt-get | dnf | pacman | apk
needs() {
    cat <<'TABLE'
build    | a C compiler     | has_compiler            | gcc libc6-dev | gcc glibc-devel | gcc | gcc musl-dev linux-headers
build    | CMake            | command -v cmake        | cmake | cmake | cmake | cmake
build    | Make             | command -v make         | make | make | make | make
build    | pkg-config       | command -v pkg-config   | pkg-config | pkgconf-pkg-config | pkgconf | pkgconf
build    | xxHash           | has_library libxxhash   | libxxhash-dev | xxhash-devel | xxhash | xxhash-dev
build    | jansson          | has_library jansson     | libjansson-dev | jansson-devel | jansson | jansson-dev
build    | PCRE2            | has_library libpcre2-8  | libpcre2-dev | pcre2-devel | pcre2 | pcre2-dev
build    | utf8proc         | has_library libutf8proc | libutf8proc-dev | utf8proc-devel | libutf8proc | utf8proc-dev
build    | Nettle           | has_library nettle      | nettle-dev | nettle-devel | nettle | nettle-dev
build    | zlib             | has_library zlib        | zlib1g-dev | zlib-devel | zlib | zlib-dev
build    | zstd             | has_library libzstd     | libzstd-dev | libzstd-devel | zstd | zstd-dev
build    | libcurl          | has_library libcurl     | libcurl4-openssl-dev ca-certificates | libcurl-devel | curl | curl-dev ca-certificates
build    | libmicrohttpd    | has_library libmicrohttpd | libmicrohttpd-dev | libmicrohttpd-devel | libmicrohttpd | libmicrohttpd-dev
test     | cmocka           | has_library cmocka      | libcmocka-dev | libcmocka-devel | cmocka | cmocka-dev
ccache   | ccache           | command -v ccache       | ccache | ccache | ccache | ccache
mpi      | MPI              | has_mpi                 | libopenmpi-dev openmpi-bin | openmpi-devel | openmpi | openmpi-dev
sanitize | the sanitizers   | has_sanitizers          | gcc | libasan libubsan libtsan | gcc | compiler-rt
fuzz     | libFuzzer        | has_fuzzer              | clang libclang-rt-dev g++ | clang compiler-rt | clang compiler-rt | clang compiler-rt
lint     | clang-format     | command -v clang-format | clang-format | clang-tools-extra | clang | clang-extra-tools
lint     | clang-tidy       | command -v clang-tidy   | clang-tidy | clang-tools-extra | clang | clang-extra-tools
lint     | ShellCheck       | command -v shellcheck   | shellcheck | ShellCheck | shellcheck | shellcheck
python   | Python with venv | has_python              | python3 python3-venv | python3 | python | python3
wheel    | Python's headers | has_python_headers      | python3-dev | python3-devel | python | python3-dev
browser  | Chromium         | has_chromium            | chromium | chromium | chromium | chromium
bench    | a C++ compiler   | command -v c++          | g++ | gcc-c++ | gcc | g++
arm64    | GCC for arm64    | command -v aarch64-linux-gnu-gcc | gcc-aarch64-linux-gnu libc6-dev-arm64-cross | gcc-aarch64-linux-gnu | aarch64-linux-gnu-gcc | gcc-aarch64-linux-gnu
arm64    | QEMU             | command -v qemu-aarch64 | qemu-user | qemu-user | qemu-user | qemu-aarch64
TABLE
}

has_library() { pkg-config --exists "$1"; }
# Open MPI's wrapper adds its folders only if some argument is not an option.
has_mpi() { command -v mpirun && echo '#include <mpi.h>' | mpicc -E -x c -; }
has_python() { python3 -c 'import ensurepip, venv'; }
has_python_headers() {
    test -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
}
has_chromium() { command -v chromium || command -v chromium-browser; }
has_compiler() { echo '#include <stdio.h>' | ${CC:-cc} -E -; }
links() { echo 'int main(void) { return 0; }' | "$@" -x c - -o /dev/null; }
has_sanitizers() {
    # shellcheck disable=SC2086 # CC may hold flags
    links ${CC:-cc} -fsanitize=address,undefined && links ${CC:-cc} -fsanitize=thread
}
has_fuzzer() {
    echo 'int LLVMFuzzerTestOneInput(void) { return 0; }' |
        clang -fsanitize=address,undefined,fuzzer -x c - -o /dev/null
}

# Prints the table's rows for what the jobs need and the machine lacks.
missing_rows() {
    needs | sed 's/ *| */|/g' | while IFS='|' read -r job name check packages; do
        case " $* " in
        *" $job "*) $check </dev/null >/dev/null 2>&1 || echo "$name|$packages" ;;
        esac
    done
}

column() { echo "$missing" | cut -d'|' -f"$1" | paste -sd"$2" -; }

give_up() {
    echo "$1: $(column 1 , | sed 's/,/, /g'). Install them, with their headers, and run this again." >&2
    [ -z "${2:-}" ] || echo "As root: $2" >&2
    exit 1
}

missing=$(missing_rows "$@")
[ -n "$missing" ] || exit 0

if command -v apt-get >/dev/null; then
    # One broken source fails the update, though the packages may well be in the others.
    install="apt-get update -qq; DEBIAN_FRONTEND=noninteractive apt-get install -qq -y"
    install="$install --no-install-recommends $(column 2 ' ')"
elif command -v dnf >/dev/null; then
    install="dnf install -y $(column 3 ' ')"
elif command -v pacman >/dev/null; then
    install="pacman -S --needed --noconfirm $(column 4 ' ')"
elif command -v apk >/dev/null; then
    install="apk add $(column 5 ' ')"
else
    give_up "Missing"
fi

as_root=
if [ "$(id -u)" -ne 0 ]; then
    command -v sudo >/dev/null || give_up "Missing" "$install"
    as_root="sudo ${SUDO_FLAGS:-}"
fi
echo "Installing what is missing: $install" >&2
$as_root sh -c "$install" || give_up "Could not install" "$install"

missing=$(missing_rows "$@")
[ -z "$missing" ] || give_up "Still missing"
