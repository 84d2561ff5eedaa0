# shellcheck shell=bash
# The Debian 13 root that holds the toolchain, and the sandbox that enters it. Runs on the host.

CACHE=$(realpath -m "${IPOIB_RS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ipoib-rs}")
HOST_PACKAGES=(bubblewrap mmdebstrap debian-archive-keyring uidmap)

install_host_tools() {
	command -v bwrap >/dev/null && command -v mmdebstrap >/dev/null && return
	local remedy="sudo apt-get install ${HOST_PACKAGES[*]}"
	((EUID == 0)) || die "bubblewrap and mmdebstrap are needed. Run: $remedy"
	say "installing ${HOST_PACKAGES[*]}"
	apt-get update -qq >&2 || say "some package lists could not be updated"
	DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "${HOST_PACKAGES[@]}" >&2 ||
		die "could not install the host's tools. Check the network, then run: $remedy"
}

root_packages() { sed 's/#.*//' "$TOP/scripts/env/packages" | xargs; }

# bootstrap DIR [MMDEBSTRAP_OPTION]...
# By way of tar, so that the files belong to the caller, who need not be root.
bootstrap() {
	find "$1" -mindepth 1 -delete
	mmdebstrap --verbose --variant=apt --format=tar "${@:2}" \
		--dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
		trixie - ${IPOIB_RS_MIRROR:+"$IPOIB_RS_MIRROR"} |
		tar -x -C "$1" --no-same-owner --exclude=./dev
}

bootstrap_root() { bootstrap "$1" --include="$(root_packages)"; }

# Sets ROOT.
ensure_root() {
	install_host_tools
	ROOT=$CACHE/root-$(root_packages | digest)
	ensure "$ROOT" "making a Debian 13 root with the toolchain and QEMU (about 3 minutes)" \
		"It needs a Debian mirror (IPOIB_RS_MIRROR names one), 4 GB in $CACHE and, unless run \
as root, a range in /etc/subuid and /etc/subgid." bootstrap_root
}

# Sets SANDBOX, a command prefix that runs its arguments in the root.
# The root is read-only, the cache is at /cache, the host's Rust is at /opt/rust, and the checkout
# is where it is on the host.
sandbox_command() {
	local dir file rust
	SANDBOX=(bwrap --die-with-parent --unshare-user --uid 0 --gid 0 --unshare-pid
		--proc /proc --dev /dev --dev-bind-try /dev/kvm /dev/kvm --dir /sys --dir /run
		--tmpfs /tmp --dir /root --dir /mnt)
	for dir in usr etc var; do SANDBOX+=(--ro-bind "$ROOT/$dir" "/$dir"); done
	for dir in bin sbin lib lib64; do SANDBOX+=(--symlink "usr/$dir" "/$dir"); done
	for file in /etc/resolv.conf /etc/hosts /etc/ssl/certs/ca-certificates.crt; do
		[[ -e $ROOT$file ]] && SANDBOX+=(--ro-bind-try "$file" "$file")
	done
	rust=$(rustc --print sysroot 2>/dev/null) && SANDBOX+=(--ro-bind "$rust" /opt/rust)
	SANDBOX+=(--bind "$CACHE" /cache --bind "$TOP" "$TOP"
		--setenv HOME /root --setenv TMPDIR /tmp --setenv LC_ALL C.UTF-8
		--setenv PATH "$TOP/scripts/env/bin:/usr/sbin:/usr/bin" --setenv IPOIB_RS_BUILDENV 1
		--unsetenv CARGO_HOME --unsetenv RUSTUP_TOOLCHAIN --unsetenv PYTHONPATH)
	"${SANDBOX[@]}" true ||
		die "bubblewrap cannot start. Allow user namespaces (sysctl user.max_user_namespaces, \
kernel.unprivileged_userns_clone); in a container, run it privileged."
}
