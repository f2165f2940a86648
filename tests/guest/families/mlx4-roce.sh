# ConnectX-3 Pro cards on Ethernet.
DEV_A=mlx4_0 DEV_B=mlx4_1 DRIVER=mlx4_core MODULES=(mlx4_ib mlx4_en mlx4_core)
source /rig/scripts/families/roce.sh

load_nic() {
	modprobe --ignore-install mlx4_core
	modprobe mlx4_en
}

# `mlx4_ib_netdev_event` ignores every network namespace but the first. So both interfaces stay in
# that one, and rules send what is meant for each through the other.
far() {
	"$@"
}

make_far() {
	ip link set "$1" name link_b
	echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
	echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
}

reach() {
	local links=([1]=link_a link_b)
	ip route replace "$1" dev "${links[${2##*.}]}" src "$2"
}

route() {
	route_family -4 192.0.2.
	route_family -6 2001:db8::
}

route_family() {
	ip "$1" route add "${2}2" dev link_a src "${2}1" table 101
	ip "$1" route add "${2}1" dev link_b src "${2}2" table 101
	ip "$1" rule add priority 2 lookup local
	ip "$1" rule add priority 1 iif lo lookup 101
	ip "$1" rule delete priority 0
}

remove_far() {
	for version in -4 -6; do
		ip $version rule add priority 0 lookup local
		ip $version rule delete priority 1
		ip $version rule delete priority 2
	done
}
