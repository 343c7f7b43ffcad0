#!/bin/sh
# install_test_tools.sh copies this to .tools/bin/NAME, where it runs the unpacked program of that name.
root="$(cd "${0%/*}/../root" && pwd)"
name=${0##*/}
for folder in "$root"/lib/*-linux-* "$root"/usr/lib/*-linux-*; do
  export LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
done
[ "$name" != openssl ] || export OPENSSL_CONF="$root/etc/ssl/openssl.cnf"
[ "$name" = sshd ] || exec "$root/usr/bin/$name" "$@"

# Since OpenSSH 9.8, sshd is several programs.
[ ! -e "$root/usr/lib/openssh/sshd-session" ] || set -- -o "SshdSessionPath \"$root/usr/lib/openssh/sshd-session\"" "$@"
[ ! -e "$root/usr/lib/openssh/sshd-auth" ] || set -- -o "SshdAuthPath \"$root/usr/lib/openssh/sshd-auth\"" "$@"
# It gets a list of accounts of its own: as root it insists on one named sshd, and this user may have no login shell.
accounts="$root/passwd.$(id -u)"
printf '%s\n' "$(id -un):*:$(id -u):$(id -g)::/:/bin/sh" 'sshd:*:65533:65533::/:/bin/false' >"$accounts.$$"
mv "$accounts.$$" "$accounts"
export LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD="$accounts" NSS_WRAPPER_GROUP=/etc/group
exec "$root/usr/sbin/sshd" "$@"
