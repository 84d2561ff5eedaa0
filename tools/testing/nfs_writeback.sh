# shellcheck shell=bash
# nfs_writeback.sh SERVER_NAMESPACE SERVER_ADDRESS CLIENT_NAMESPACE CABLE
# Writes more to NFS than fits in the free memory, beginning while the client's CABLE is out.
# Prints the KiB that waited for the link, and the pages that the kernel had to reclaim.
set -euo pipefail
server=(nsenter "--net=/run/netns/$1") client=(nsenter "--net=/run/netns/$3") cable=$4
FILE_MIB=48 SPARE_MIB=40

available_mib() { awk '/^MemAvailable/ { print int($2 / 1024) }' /proc/meminfo; }
reclaimed() { awk '/^pgsteal_(kswapd|direct) / { n += $2 } END { print n }' /proc/vmstat; }

mkdir /run/{export,mount,ballast}
mount -t tmpfs -o size=100% tmpfs /run/export
mount -t tmpfs -o size=100% tmpfs /run/ballast
mount -t tmpfs tmpfs /var/lib/nfs
touch /var/lib/nfs/etab
"${server[@]}" bash -ec "
	mount -t nfsd nfsd /proc/fs/nfsd
	exportfs -o rw,fsid=0,no_root_squash 198.51.100.0/24:/run/export
	rpc.mountd --no-nfs-version 3
	rpc.nfsd --no-nfs-version 3 --grace-time 10 2"
"${client[@]}" mount -t nfs4 -o timeo=50,wsize=131072 "$2:/" /run/mount

# The server shares this memory, so its copy of the file is there from the start.
head -c 1M /dev/urandom >/run/block
content() { for ((n = 0; n < FILE_MIB; n++)); do cat /run/block; done; }
fallocate -l ${FILE_MIB}M /run/export/file
echo 1 >/proc/sys/vm/drop_caches
# The default limit would still be that for all of the memory, and invite the OOM killer.
echo $((SPARE_MIB / 2 << 20)) >/proc/sys/vm/dirty_bytes
# Pages that were freed a moment ago do not count as available yet.
while excess=$(($(available_mib) - SPARE_MIB)) && ((excess > 0)); do
	fallocate -l "${excess}M" "$(mktemp -p /run/ballast)"
done

before=$(reclaimed)
content | {
	echo 0 >"$cable"
	exec dd bs=1M conv=fsync iflag=fullblock status=none
} 1<>/run/mount/file &
sleep 5
dirty_kib=$(awk '/^(Dirty|Writeback):/ { n += $2 } END { print n }' /proc/meminfo)
echo 1 >"$cable"
wait $!
echo "$dirty_kib" $(($(reclaimed) - before))
rm /run/ballast/*
content | cmp - /run/export/file
