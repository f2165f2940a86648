#include "promises.h"

#include <time.h>

static void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
	struct ibv_port_attr port;
	EXPECT(!ibv_query_port(qp->context, 1, &port));
	struct ibv_qp_attr it = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .ah_attr = {.dlid = port.lid, .port_num = 1},
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
	};
	const int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
	};
	EXPECT(qp->state == IBV_QPS_RESET);
	for (it.qp_state = IBV_QPS_INIT; it.qp_state <= IBV_QPS_RTS; it.qp_state++)
		EXPECT(!ibv_modify_qp(qp, &it, IBV_QP_STATE | masks[it.qp_state - IBV_QPS_INIT]) && qp->state == it.qp_state);
}

struct link open_link(uint32_t depth)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct link link = {.context = ibv_open_device(devices[0]), .bytes = calloc(1, BYTES)};

	ibv_free_device_list(devices);
	EXPECT(link.context && (link.pd = ibv_alloc_pd(link.context)) && (link.channel = ibv_create_comp_channel(link.context)));
	EXPECT(link.mr = ibv_reg_mr(link.pd, link.bytes, BYTES, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ));
	for (long end = 0; end < 2; end++) {
		EXPECT(link.cqs[end] = ibv_create_cq(link.context, 2 * depth, (void *)end, link.channel, 0));
		struct ibv_qp_init_attr_ex settings = {
			.send_cq = link.cqs[end], .recv_cq = link.cqs[end], .cap = {depth, depth, 2, 2, 64}, .qp_type = IBV_QPT_RC,
			.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = link.pd,
			.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
		};
		EXPECT(link.qps[end] = ibv_create_qp_ex(link.context, &settings));
	}
	connect_qp(link.qps[0], link.qps[1]->qp_num);
	connect_qp(link.qps[1], link.qps[0]->qp_num);
	return link;
}

/* Its ID is the offset that it writes at. */
int write_bytes(const struct link *link, uint32_t lkey, size_t from, size_t to, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)link->bytes + from, length, lkey};
	struct ibv_send_wr *bad, wr = {
		.wr_id = to, .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = {(uintptr_t)link->bytes + to, link->mr->rkey},
	};
	return ibv_post_send(link->qps[0], &wr, &bad);
}

struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;

	for (time_t end = time(NULL) + 20; !(count = ibv_poll_cq(cq, 1, &wc));)
		EXPECT(time(NULL) < end);
	EXPECT(count == 1);
	return wc;
}

int main(int count, char **arguments)
{
#define ROW(name) {#name, name}
	const struct { const char *name; void (*check)(void); } all[] = {
		ROW(threads), ROW(refusals), ROW(unmapped), ROW(forked), ROW(foreign_key), ROW(short_receive),
		ROW(destroyed), ROW(channels), ROW(abort_batch), ROW(unattended), ROW(many_objects),
		ROW(rejected), ROW(peer_exits), ROW(exit_in_handler), ROW(peer_killed), ROW(many_connections),
	};
	for (size_t at = 0; count == 2 && at < sizeof(all) / sizeof(*all); at++)
		if (!strcmp(arguments[1], all[at].name))
			return all[at].check(), 0;
	EXPECT(!"there is such a promise");
}
