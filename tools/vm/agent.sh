# shellcheck shell=bash
# The guest's side of guest.py. A request is its length on one line, then a call of a function
# below. A reply is a status, an output and an error output, each ended by a NUL.
# Builtins do the work: under emulation, starting a program takes tenths of a second.
# No locale is set, so lengths are in bytes.
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
JOBS=/run/jobs
pids=()

# port NAME: prints the device of a virtio port, once the host has announced it.
port() {
	local file name
	while :; do
		for file in /sys/class/virtio-ports/*/name; do
			read -r name <"$file" || continue
			[[ $name == "$1" ]] || continue
			file=${file%/name}
			echo "/dev/${file##*/}"
			return
		done 2>/dev/null
	done
}

reply() { printf '%s\0' "${1-0}" "${2-}" "${3-}" >&3; }

# start ID SCRIPT
start() {
	# Job control gives the script a process group, and leaves its SIGINT alone.
	set -m
	(
		set -e -o pipefail
		eval "$2"
	) </dev/null >"$JOBS/$1.out" 2>"$JOBS/$1.err" 3>&- &
	set +m
	pids[$1]=$!
	reply
}

# peek ID [STATUS]
peek() { reply "${2-0}" "$(<"$JOBS/$1.out")" "$(<"$JOBS/$1.err")"; }

# finish ID
finish() {
	wait "${pids[$1]}"
	peek "$1" $?
}

# signal NAME ID...
signal() {
	local id
	for id in "${@:2}"; do kill -s "$1" -- "-${pids[id]}"; done
	reply
}

# mark TEXT
mark() {
	echo "$1" >/dev/kmsg
	reply
}

mkdir $JOBS
ip link set lo up
echo 8 >/proc/sys/kernel/printk
exec 3<>"$(port agent)"
reply
while read -r length <&3 && read -r -N "$length" request <&3; do
	eval "$request" 2>/dev/null
done
