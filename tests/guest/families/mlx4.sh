# ConnectX cards on InfiniBand.
DEV_A=mlx4_0 DEV_B=mlx4_1 DRIVER=mlx4_core

load() {
	# Debian's settings would also load the Ethernet driver.
	modprobe --ignore-install mlx4_core "$@"
	modprobe -a mlx4_ib ib_umad
}

unload() {
	rmmod mlx4_ib mlx4_core
}
