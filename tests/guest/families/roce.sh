# Cards on Ethernet. DEV_A has 192.0.2.1 and 2001:db8::1, and DEV_B the same ending in 2.
# The GIDs are, from 0: link-local, IPv4 and IPv6, each as RoCE v1 and then as v2.
# The family defines `load_nic`, and sets MODULES to its RDMA driver and then its Ethernet driver.
#
# Under our own driver a card has only its link-local address, unless its program gives it another.
# The last of its six GIDs needs an IPv6 address.
[[ -z $VFIO ]] || : "${GID:=0}" "${EMPTY_GID=5}"
: "${GID:=3}"

# DEV_B's interface has a network namespace of its own, or the kernel would answer without the cards.
far() {
	ip netns exec far "$@"
}

# The interface of PCI function $1, which must not be in `far` yet.
link_of() {
	basename /sys/bus/pci/devices/"$1"/net/*
}

# configure NAME HOST [far]: gives an interface its addresses, and brings it up.
configure() {
	${3-} ip address add "192.0.2.$2/24" dev "$1"
	${3-} ip address add "2001:db8::$2/64" dev "$1" nodad
	${3-} ip link set "$1" up
}

# Loads the Ethernet driver alone, and puts the last card's interface into `far` as `link_b`.
load_ethernet() {
	load_nic
	modprobe rdma_ucm
	make_far "$(link_of "$(card "$CARDS")")"
}

make_far() {
	ip netns add far
	far ip link set lo up
	ip link set "$1" netns far name link_b
}

remove_far() {
	ip netns delete far
}

# Runs once both interfaces are up.
route() {
	:
}

# reach HOST OWN: sends what is meant for a third host through the interface that has the address OWN.
reach() {
	:
}

load() {
	load_ethernet
	ip link set "$(link_of "$(card 1)")" name link_a
	configure link_a 1
	configure link_b 2 far
	route
	modprobe "${MODULES[0]}"
	await_neighbours
}

# A queue pair's set-up waits only a second for a neighbour's address.
await_neighbours() {
	await ping -q -c 1 -W 1 192.0.2.2 >/dev/null
	await ping -q -c 1 -W 1 2001:db8::2 >/dev/null
}

unload() {
	rmmod "${MODULES[@]}"
	remove_far
}
