# The kernel's Soft-RoCE on a virtio interface, and one card of a RoCE family at the far end of its wire.
DEV_B=$DEV_A DEV_A=rxe0

load() {
	modprobe virtio_net
	load_rxe
	ip link set "$(basename /sys/bus/virtio/drivers/virtio_net/virtio*/net/*)" name link_a
	load_ethernet
	rdma link add rxe0 type rxe netdev link_a
	# Soft-RoCE has one GID for each address where the card has two. Spare addresses take the places
	# between, so that one index means the same at both ends.
	local index=0 address
	for address in 198.51.100.1/32 198.51.100.2/32 192.0.2.1/24 198.51.100.3/32; do
		ip address add $address dev link_a
		await has_gid $((++index))
	done
	ip address add 2001:db8::1/64 dev link_a nodad
	ip link set link_a up
	configure link_b 2 far
	route
	modprobe "${MODULES[0]}"
	await_neighbours
}

has_gid() {
	grep -q '[1-9a-f]' "/sys/class/infiniband/rxe0/ports/1/gids/$1"
}
