#!/bin/sh
# Lists the functions that some public headers declare, sorted. Usage: public-symbols.sh HEADER...
set -eu
cat "$@" | tr '\n' ' ' | grep -o 'PLI_API [^(;#]*(' | grep -o 'pli_[a-z0-9_]*($' | tr -d '(' |
    LC_ALL=C sort -u
