#!/bin/sh
# Unpacks Debian's arm64 builds of the libraries that Pliant and its tests link, once, into a folder
# that the cross compiler and QEMU take as their root. The system's own packages are not touched.
# Usage: arm64-libraries.sh FOLDER
set -eu

packages="libxxhash-dev libjansson-dev libpcre2-dev libutf8proc-dev nettle-dev libcurl4-openssl-dev libcmocka-dev"
packages="$packages zlib1g-dev libzstd-dev libmicrohttpd-dev"
root=$1
[ "$(cat "$root/packages.txt" 2>/dev/null)" != "$packages" ] || exit 0

if ! command -v apt-get >/dev/null; then
    echo "The arm64 libraries come from Debian's packages, and this system has no apt-get." >&2
    exit 1
fi
echo "Unpacking arm64 libraries in $root" >&2
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$root" "$state/lists/partial" "$state/archives/partial"
touch "$state/status"

apt_for_arm64() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 \
        -o APT::Sandbox::User="$(id -un)" -o Dir::State="$state" -o Dir::Cache="$state" \
        -o Dir::State::status="$state/status" "$@"
}
apt_for_arm64 update || true # one broken source fails it, though the others may suffice
# shellcheck disable=SC2086
apt_for_arm64 install --download-only --no-install-recommends -y $packages
for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
echo "$packages" >"$root/packages.txt"
