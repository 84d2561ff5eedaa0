#!/busybox sh
# shellcheck shell=dash
# The guest's first process: mounts the build environment as the root, and starts the agent.
# The kernel's command line sets VM_SETTINGS, a file on the host that sets the other variables.
# shellcheck disable=SC2154
set -e
/busybox mkdir -p /bin /host /layers /new /proc
/busybox --install -s /bin
for module in /*.ko; do
	[ ! -e "$module" ] || insmod "$module"
done

# mount_9p TAG DIRECTORY OPTIONS
mount_9p() { mkdir -p "$2" && mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"; }
# mount_new TYPE DIRECTORY
mount_new() { mkdir -p "/new$2" && mount -t "$1" "$1" "/new$2"; }
# show HOST_DIRECTORY DIRECTORY
show() { mkdir -p "/new$2" && mount -o bind "/host$1" "/new$2"; }

mount_9p root /host ro,cache=loose
# shellcheck source=/dev/null
. "/host$VM_SETTINGS"
mount -t tmpfs tmpfs /layers
mkdir /layers/upper /layers/work
mount -t overlay -o lowerdir=/host,upperdir=/layers/upper,workdir=/layers/work overlay /new

mount_new proc /proc
mount_new sysfs /sys
mount_new debugfs /sys/kernel/debug
mount_new devtmpfs /dev
mount_new devpts /dev/pts
for directory in /dev/shm /root /run /tmp /var/log /var/tmp; do mount_new tmpfs $directory; done
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

show "$checkout" "$checkout"
show "$image/bin" /usr/local/bin
show "$image/lib/modules" /usr/lib/modules
tag=0
for directory; do
	mount_9p share$tag "/new$directory" cache=mmap
	tag=$((tag + 1))
done
[ "$writable_root" = 1 ] || mount -o remount,ro overlay /new

exec switch_root /new /bin/bash "$checkout/tools/vm/agent.sh"
