# shellcheck shell=bash
# Helpers for the scripts that fill the cache.

say() { printf '[ipoib-rs] %s\n' "$*" >&2; }

die() {
	say "error: $*"
	exit 1
}

# A short digest of standard input, to name a cache entry after what it is made from.
digest() { sha256sum | cut -c1-12; }

# ensure DIR DESCRIPTION REMEDY FUNCTION
# Runs `FUNCTION DIR` unless it has completed before. DIR survives an interruption, so that the
# function can resume. Concurrent callers wait for the first.
ensure() {
	local dir=$1 what=$2 remedy=$3 step=$4 log=$1.log lock worker status=0 began=$SECONDS
	[[ -e $dir/.complete ]] && return
	mkdir -p "$dir" || die "cannot create $dir; set IPOIB_RS_CACHE to a writable directory"
	exec {lock}>"$dir.lock"
	flock -n "$lock" || { say "waiting for another run: $what" && flock "$lock"; }
	if [[ ! -e $dir/.complete ]]; then
		say "$what"
		(set -e; "$step" "$dir"; touch "$dir/.complete") >"$log" 2>&1 </dev/null &
		worker=$!
		# A background job ignores the terminal's interrupt.
		trap 'kill_tree "$worker"; exit 130' INT TERM
		until timeout 30 tail --pid="$worker" -s 0.2 -f /dev/null; do
			say "  $((SECONDS - began)) s: $(tail -n 1 "$log" | cut -c1-90)"
		done
		wait "$worker" || status=$?
		trap - INT TERM
		if ((status)); then
			tail -n 20 "$log" >&2
			die "that step failed. $remedy Running the command again resumes it."
		fi
	fi
	exec {lock}>&-
}

kill_tree() {
	local children child
	children=$(cat /proc/"$1"/task/*/children 2>/dev/null) || true
	kill "$1" 2>/dev/null || true
	for child in $children; do kill_tree "$child"; done
}
