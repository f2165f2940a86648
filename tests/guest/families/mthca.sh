# InfiniHost cards, of either variant.
DEV_A=mthca0 DEV_B=mthca1 DRIVER=ib_mthca

load() {
	modprobe ib_mthca "$@"
	modprobe -a ib_uverbs ib_umad
}

unload() {
	rmmod ib_mthca
}
