# shellcheck shell=bash disable=SC2016
# In a guest where either IPoIB driver has made ib0, which is down, on an active port: does what an
# administrator might. Prints each command, a tab, and all that it printed, on one line.
cd /sys/class/net || exit

see() {
	local output
	# Leaves out where an error arose, and the first four bytes of an address.
	output=$(eval "$1" 2>&1)
	[[ $output =~ ^(.*:\ )(write\ error:\ .*)$ ]] && output=${BASH_REMATCH[2]#*: }
	output=${output/=??:??:??:??:fe:80/=fe:80}
	printf '%s\t%s\n' "$1" "${output//[$'\n\t']/ }"
}
# show FILE...: of those that exist.
show() { for file; do [[ ! -e $file ]] || echo "${file#*/}=$(<"$file")"; done; }
await() { for _ in {1..1000}; do eval "$1" && return; sleep 0.02; done; echo "never: $1"; }
kind() { ip -details link show "$1" | grep -oE 'ipoib +pkey .* umcast [0-9]+'; }
# address BYTES: that of ib0, with another end.
address() { local own; own=$(<ib0/address) && echo "${own::-${#1}}$1"; }

see 'show ib0/{type,addr_len,broadcast,flags,tx_queue_len,mtu,dev_id,dev_port}'
see 'show ib0/{pkey,mode,umcast,parent,addr_assign_type,operstate}'
see 'head -c 2 ib0/address'
see 'show ib0/address'
see 'stat -c %n=%a ib0/{pkey,mode,umcast,dev_id,create_child,delete_child}'
see 'realpath ib0/device'
see '[[ $(<ib0/iflink) == $(<ib0/ifindex) ]] && echo itself'
see 'kind ib0'
see 'ip -d link show ib0 | grep -o "minmtu [0-9]*"'
see 'ip -d link show ib0 | grep -o "maxmtu [0-9]*"'
see 'ethtool -i ib0 | grep driver'
see 'ethtool -i ib0 | grep -v driver'
see 'ethtool ib0 | grep Speed'

for value in 1 0 2 0x0 on; do see "echo $value >ib0/umcast && show ib0/umcast"; done
for value in connected datagram Datagram fast; do see "echo $value >ib0/mode && show ib0/{mode,mtu}"; done
see 'printf datagram >ib0/mode'
see 'ip link set ib0 type ipoib mode connected umcast 1 && kind ib0'
see 'ip link set ib0 type ipoib mode datagram umcast 0 && kind ib0'
see 'ip link set ib0 type ipoib pkey 0xffff'
see 'ip link set ib0 type ipoib pkey 0x8005'

ip link set ib0 up
await '[[ $(<ib0/operstate) == up ]]'
see 'show ib0/{mtu,carrier,speed,duplex}'
see 'ethtool ib0'
see 'ethtool -S ib0 | head -n 9 | cut -d : -f 1'
see 'ethtool -C ib0 rx-usecs 30 rx-frames 8 && ethtool -c ib0 | grep -E "^rx-(usecs|frames):"'
see 'ethtool -C ib0 rx-usecs 65536'
see 'ethtool -C ib0 tx-usecs 1'
see 'ethtool -G ib0 rx 64'
for mtu in 71 72 1500 4092 4093 65521; do see "ip link set ib0 mtu $mtu && show ib0/mtu"; done
see 'echo connected >ib0/mode && show ib0/mtu'
see 'ip link set ib0 mtu 9000 && show ib0/mtu'
see 'echo datagram >ib0/mode && show ib0/mtu'
see 'ip link set ib0 address $(address 99)'

for pkey in 0x8001 2 010 0 0x8000 0x10000 -1 blue 0x8001 0xffff; do
	see "echo $pkey >ib0/create_child && echo ib0.*"
done
see 'echo 80a1 >ib0/create_child && ls -d ib0.0050'
echo 0x8050 2>/dev/null >ib0/delete_child
see 'show ib0.0002/{pkey,mode,umcast,parent,broadcast,mtu,flags,dev_port,create_child,device}'
see 'show ib0.0002/address'
see 'kind ib0.0002'
see '[[ $(<ib0.0002/iflink) == $(<ib0/ifindex) ]] && echo parent'
see 'setpriv --bounding-set -net_admin bash -c "echo 0x8009 >ib0/create_child"'
for pkey in 0x8002 0x8007 0 blue 8; do see "echo $pkey >ib0/delete_child"; done
await '[[ ! -e ib0.0002 ]]'
see 'ip link del ib0.8001'

see 'ip link add link ib0 name a type ipoib && kind a'
see 'ip link add link ib0 name b type ipoib pkey 3 mode connected umcast 1 && kind b && show b/mtu'
see 'ip link add link ib0 name c type ipoib pkey 0x8003 && show c/{broadcast,mtu,tx_queue_len,operstate}'
see 'ip link add link ib0 name d mtu 1400 type ipoib && show d/mtu'
see 'ip link add link ib0 name e address $(address 99) type ipoib && show e/address'
see 'ip link add link ib0 type ipoib && echo ipoib*'
see 'show c/{pkey,mode,umcast,parent}'
see 'echo 0x8003 >ib0/delete_child'
see 'ip link add link ib0 name a type ipoib'
see 'ip link add link ib0 name z type ipoib pkey 0x8000'
see 'ip link add link a name z type ipoib'
see 'ip link add link lo name z type ipoib'
see 'ip link add name z type ipoib'
see 'ip link del ib0 && ls -d ib0'

ip link set ib0 down
ip link set ib0 up
await '[[ $(<a/operstate) == up && $(<c/flags) == 0x1003 && $(<e/flags) == 0x1003 ]]'
see 'show {a,c,e}/{flags,carrier}'
ip link set ib0 down
await '[[ $(<a/flags) == 0x1002 && $(<c/flags) == 0x1002 ]]'
own=$(<ib0/address)
see 'ethtool ib0'
see 'ip link set ib0 address $(address 00:00:00:00:00:00:00:00)'
see 'ip link set ib0 address ${own/fe:80/fe:c0}'
see 'ip link set ib0 address $(address 77) && show ib0/address'
see 'show a/address'
ip link set ib0 address "$own"
ip link set ib0 up
await '[[ $(<ib0/operstate) == up && $(<a/operstate) == up ]]'

ip netns add away
ip link set ib0 netns away
(cd / && ip netns exec away bash -c 'echo 0x8004 >/sys/class/net/ib0/create_child')
see 'ip -n away link | grep -c ib0.8004'
ip link set a netns away
ip netns del away
await '[[ -e ib0 && -e a ]]'
see 'kind a'
