#!/bin/sh
# The tests need qemu-user, OpenSSH and openssl. This unpacks those that are not on the PATH into .tools, where the tests
# look. It needs no root, and installs and starts nothing. With --all it unpacks them even if they are on the PATH.
set -eu
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
PATH="$tools/bin:$PATH:/usr/sbin"
option=${1:-}
packages=
programs=

# Takes some packages, and then the programs that they bring.
need() {
  from=$1
  shift
  for program; do
    if [ "$option" = --all ] || ! command -v "$program" >/dev/null; then
      packages="$packages $from"
      programs="$programs $program"
    fi
  done
}

need qemu-user qemu-aarch64 qemu-arm qemu-ppc qemu-riscv64 qemu-s390x qemu-x86_64
need openssh-client ssh ssh-keygen
need openssl openssl
case $(getent passwd "$(id -u)" 2>/dev/null) in
*/nologin | */false) [ -e "$tools/bin/sshd" ] || option=--all ;; # the system's sshd would not let this user in
esac
need "openssh-server libnss-wrapper" sshd
[ -n "$programs" ] || exit 0

if ! command -v apt-get >/dev/null; then
  echo "The tests need these programs on the PATH:$programs" >&2
  echo "Install qemu-user, OpenSSH's client and server, and openssl. The ssh service need not be enabled." >&2
  exit 1
fi

echo "Unpacking into $tools:$programs"
rm -rf "$tools/apt"
mkdir -p "$tools/apt/lists/partial" "$tools/apt/archives/partial" "$tools/root" "$tools/bin"
# apt still reads the system's sources and what is installed, so it also fetches the libraries that are lacking.
cat >"$tools/apt/config" <<END
Dir::State::Lists "$tools/apt/lists";
Dir::Cache "$tools/apt";
Dir::Cache::Archives "$tools/apt/archives";
Dir::Log "$tools/apt";
Debug::NoLocking "true";
APT::Sandbox::User "$(id -un)";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
END
apt-get -c "$tools/apt/config" -qq update || echo "Going on with the sources that answered." >&2
apt-get -c "$tools/apt/config" -qq install --download-only --reinstall --no-install-recommends $packages
for package in "$tools"/apt/archives/*.deb; do
  dpkg-deb --extract "$package" "$tools/root"
done
rm -rf "$tools/apt"

for program in $programs; do
  cp "$(dirname "$0")/unpacked_tool.sh" "$tools/bin/.draft"
  chmod 755 "$tools/bin/.draft"
  mv "$tools/bin/.draft" "$tools/bin/$program"
done
