# shellcheck shell=bash
# cycle.sh ADDRESS ROUNDS
# Sends to ADDRESS, then takes ib0 down and up; each round leaves a different gap in the ring.
# Prints the longest that going down took, in microseconds.
# No program starts between a send and the down, since the gap would close meanwhile.
set -eu
coproc IP { exec ip -brief -batch -; }

pause() { read -r -t 0.01 -u "${IP[0]}" || true; }

set_link() {
	printf 'link set ib0 %s\nlink show ib0\n' "$1" >&"${IP[1]}"
	read -r -u "${IP[0]}"
}

send() { echo >"/dev/udp/$1/9"; }

packets() { read -r "$1" </sys/class/net/ib0/statistics/tx_packets; }

longest=0 before=0 now=0
for ((round = 0; round < $2; round++)); do
	# An ARP request and two datagrams show that the neighbour is resolved again.
	packets before
	until packets now && ((now >= before + 3)); do
		send "$1"
		pause
	done
	for ((extra = 0; extra < round % 16; extra++)); do send "$1"; done

	began=${EPOCHREALTIME/./}
	set_link down
	took=$((${EPOCHREALTIME/./} - began))
	longest=$((took > longest ? took : longest))

	set_link up
	# Reading this starts the queue at once, which the kernel may otherwise put off for a second.
	until read -r carrier </sys/class/net/ib0/carrier && ((carrier)); do pause; done
done
echo "$longest"
