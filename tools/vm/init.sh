#!/busybox sh
# shellcheck shell=dash
# The guest's first process: mounts the build environment as the root, and starts the agent.
# With a disk it starts systemd, which starts the agent.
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
if [ "$disk" = 1 ]; then
	chroot /host /usr/sbin/modprobe -d "$kernel" -a virtio_blk ext4
	mount -t devtmpfs devtmpfs /dev
	mount -t ext4 /dev/vda /layers
else
	mount -t tmpfs tmpfs /layers
fi
mkdir -p /layers/upper /layers/work
mount -t overlay -o "lowerdir=/host$base,upperdir=/layers/upper,workdir=/layers/work" overlay /new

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

if [ -z "$base" ]; then
	show "$checkout" "$checkout"
	show "$image/bin" /usr/local/bin
	show "$image/lib/modules" /usr/lib/modules
fi
tag=0
for directory; do
	mount_9p share$tag "/new$directory" cache=mmap
	tag=$((tag + 1))
done

echo '<4>vm: root mounted' >/new/dev/kmsg
if [ "$disk" = 1 ]; then
	mkdir -p /new/run/systemd/system
	cp "/host$checkout/tools/vm/agent.sh" /new/run
	cp "/host$checkout/tools/vm/vm-agent.service" /new/run/systemd/system
	# Under emulation these are most of a boot. udev still sees each device that comes later.
	for unit in ldconfig modprobe@ systemd-hwdb-update systemd-journal-catalog-update \
		systemd-udev-trigger; do
		ln -s /dev/null /new/run/systemd/system/$unit.service
	done
	exec switch_root /new /usr/lib/systemd/systemd
fi

# OpenSM does not start without its cache.
mount_new tmpfs /var/cache
# There is no udev to load the connection manager with an adapter, and insmod needs it.
mkdir /new/run/modprobe.d
echo 'softdep ib_core post: ib_cm' >/new/run/modprobe.d/vm.conf
[ "$writable_root" = 1 ] || mount -o remount,ro overlay /new
exec switch_root /new /bin/bash "$checkout/tools/vm/agent.sh"
