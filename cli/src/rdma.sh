#!/bin/sh
# Stands in for iproute2's `rdma`, which asks the kernel and so cannot see a software card.
# Test suites find a card's network interface by it, and from that an address to listen on.
json= words=
for word; do
	case $word in
	-j | --json) json=1 ;;
	-* | show | bareverbs0 | bareverbs0/1) ;;
	*) words=$words$word ;;
	esac
done
if [ "$words" != link ]; then
	echo 'rdma: under `bareverbs run`, there is only `rdma link`' >&2
	exit 1
elif [ "$json" ]; then
	echo '[{"ifindex":0,"ifname":"bareverbs0","port":1,"state":"ACTIVE","physical_state":"LINK_UP","netdev":"lo","netdev_index":1}]'
else
	echo 'link bareverbs0/1 state ACTIVE physical_state LINK_UP netdev lo'
fi
