/* libibverbs, behind calls that are simple to make from Rust. src/libibverbs.rs has the same
 * structs, and says what each call does. */
#include <endian.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

enum { SGES = 32, BATCH = 600, OBJECTS = 32, QPS = 10000, BURST = 256, CHAIN = 16 };

enum way { CLASSIC, EXTENDED, UNLOCKED };

struct path {
	uint8_t gid[16];
	uint32_t flow_label;
	uint16_t lid;
	uint8_t port, service_level, path_bits, rate, routed, gid_index, hop_limit, traffic_class;
};

struct sizes { uint32_t send_depth, recv_depth, send_sges, recv_sges, inline_bytes; };

struct work {
	uint64_t id, remote, compare_add, swap;
	uint32_t opcode, flags, word, rkey, object, qpn, access, count;
	struct ibv_sge sges[SGES];
};

struct peer {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	/* The same CQ, unless the way is the classic one. */
	struct ibv_cq_ex *extended;
	struct ibv_xrcd *xrcd;
	struct ibv_qp *qps[QPS];
	struct ibv_srq *srqs[OBJECTS];
	struct ibv_ah *addresses[OBJECTS];
	struct ibv_mw *windows[OBJECTS];
	struct ibv_send_wr chain[CHAIN];
	struct ibv_recv_wr receives[CHAIN];
};

static struct ibv_cq *create_cq(struct peer *p, enum way way, int capacity)
{
	if (way == CLASSIC)
		return ibv_create_cq(p->context, capacity, NULL, p->channel, 0);
	struct ibv_cq_init_attr_ex init = { .cqe = capacity, .channel = p->channel };
	if (way == UNLOCKED) {
		struct ibv_td_init_attr thread = { 0 };
		struct ibv_parent_domain_init_attr parent = { p->pd, ibv_alloc_td(p->context, &thread) };
		if (!parent.td || !(p->pd = ibv_alloc_parent_domain(p->context, &parent)))
			return NULL;
		init.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS;
		init.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	}
	return ibv_cq_ex_to_cq(p->extended = ibv_create_cq_ex(p->context, &init));
}

struct peer *peer_open(const char *name, enum way way, int capacity, void *memory, size_t bytes)
{
	struct peer *p = calloc(1, sizeof *p);
	for (struct ibv_device **d = ibv_get_device_list(NULL); d && *d; d++)
		if (!strcmp(ibv_get_device_name(*d), name))
			p->context = ibv_open_device(*d);
	int ready = p->context && (p->pd = ibv_alloc_pd(p->context)) &&
		(p->mr = ibv_reg_mr(p->pd, memory, bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) &&
		(p->channel = ibv_create_comp_channel(p->context)) &&
		(p->cq = create_cq(p, way, capacity));
	return ready ? p : NULL;
}

int peer_create_srq(struct peer *p, int index, int xrc, uint32_t depth, uint32_t sges)
{
	struct ibv_srq_init_attr plain = { .attr = { depth, sges } };
	if (!xrc)
		return !(p->srqs[index] = ibv_create_srq(p->pd, &plain));
	struct ibv_xrcd_init_attr domain = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT };
	struct ibv_srq_init_attr_ex init = {
		.attr = plain.attr, .srq_type = IBV_SRQT_XRC, .pd = p->pd, .cq = p->cq,
		.xrcd = ibv_open_xrcd(p->context, &domain),
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
	};
	return !init.xrcd || !(p->srqs[index] = ibv_create_srq_ex(p->context, &init));
}

int peer_create_qp(struct peer *p, int index, int type, int srq, struct sizes *sizes)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = p->cq, .recv_cq = p->cq, .srq = srq < 0 ? NULL : p->srqs[srq], .qp_type = type,
		.cap = { sizes->send_depth, sizes->recv_depth, sizes->send_sges, sizes->recv_sges, sizes->inline_bytes },
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = p->pd,
	};
	if (p->extended) {
		init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		init.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE;
	}
	p->qps[index] = ibv_create_qp_ex(p->context, &init);
	struct ibv_qp_cap *cap = &init.cap;
	*sizes = (struct sizes){ cap->max_send_wr, cap->max_recv_wr, cap->max_send_sge, cap->max_recv_sge, cap->max_inline_data };
	return !p->qps[index];
}

int peer_restart(struct peer *p, int index, uint32_t psn)
{
	struct ibv_qp *qp = p->qps[index];
	int failed = 0;
	for (int state = qp->state == IBV_QPS_RESET ? IBV_QPS_INIT : IBV_QPS_RESET; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state, .port_num = 1, .path_mtu = IBV_MTU_1024, .sq_psn = psn,
					    .ah_attr = { .grh.dgid.raw = { 0xfe, 0x80, [15] = 2 }, .is_global = 1, .dlid = 2, .port_num = 1 } };
		static const int sets[] = { 0, IBV_QP_PORT, IBV_QP_PATH_MTU, IBV_QP_SQ_PSN };
		/* The kernel's stand-in would not miss these, but our own libibverbs does. */
		static const int reliable[] = {
			0, IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
			IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
			IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
		};
		failed |= ibv_modify_qp(qp, &attr, IBV_QP_STATE | sets[state] | (qp->qp_type == IBV_QPT_RC ? reliable[state] : 0));
	}
	return failed;
}

int peer_create_address(struct peer *p, int index, const struct path *path)
{
	struct ibv_ah_attr attr = {
		.grh = { .flow_label = path->flow_label, .sgid_index = path->gid_index,
			 .hop_limit = path->hop_limit, .traffic_class = path->traffic_class },
		.dlid = path->lid, .sl = path->service_level, .src_path_bits = path->path_bits,
		.static_rate = path->rate, .is_global = path->routed, .port_num = path->port,
	};
	memcpy(attr.grh.dgid.raw, path->gid, sizeof path->gid);
	return !(p->addresses[index] = ibv_create_ah(p->pd, &attr));
}

int peer_create_window(struct peer *p, int index, int type)
{
	return !(p->windows[index] = ibv_alloc_mw(p->pd, type));
}

static void describe(struct peer *p, struct ibv_qp *qp, struct work *w, struct ibv_send_wr *wr, struct ibv_mw *window)
{
	*wr = (struct ibv_send_wr){ .wr_id = w->id, .sg_list = w->sges, .num_sge = w->count, .opcode = w->opcode,
				    .send_flags = w->flags, .imm_data = htobe32(w->word), .wr.rdma = { w->remote, w->rkey } };
	if (qp->qp_type == IBV_QPT_XRC_SEND)
		wr->qp_type.xrc.remote_srqn = w->qpn;
	if (qp->qp_type == IBV_QPT_UD) {
		wr->wr.ud.ah = p->addresses[w->object];
		wr->wr.ud.remote_qpn = w->qpn;
		wr->wr.ud.remote_qkey = w->rkey;
	}
	switch (w->opcode) {
	case IBV_WR_ATOMIC_CMP_AND_SWP:
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wr->wr.atomic.compare_add = w->compare_add;
		wr->wr.atomic.swap = w->swap;
		wr->wr.atomic.rkey = w->rkey;
		break;
	case IBV_WR_LOCAL_INV:
	case IBV_WR_SEND_WITH_INV:
		wr->invalidate_rkey = w->rkey;
		break;
	case IBV_WR_BIND_MW:
		/* A bind names the window as the one before it in the chain leaves it. */
		*window = *p->windows[w->object];
		wr->bind_mw.mw = window;
		wr->bind_mw.rkey = p->windows[w->object]->rkey = ibv_inc_rkey(window->rkey);
		wr->bind_mw.bind_info = (struct ibv_mw_bind_info){ p->mr, (uintptr_t)p->mr->addr + w->remote, w->swap, w->access };
	}
}

int peer_post_sends(struct peer *p, int index, struct work *works, int count)
{
	static struct ibv_send_wr chain[BATCH];
	static struct ibv_mw windows[BATCH];
	struct ibv_send_wr *refused = chain + count;
	for (int i = 0; i < count; i++) {
		describe(p, p->qps[index], works + i, chain + i, windows + i);
		chain[i].next = i + 1 < count ? chain + i + 1 : NULL;
	}
	if (!ibv_post_send(p->qps[index], chain, &refused))
		return count;
	/* A bind that was refused has not used up its key. */
	for (int i = count - 1; i >= refused - chain; i--)
		if (chain[i].opcode == IBV_WR_BIND_MW)
			p->windows[works[i].object]->rkey = windows[i].rkey;
	return refused - chain;
}

int peer_post_receives(struct peer *p, int index, int shared, struct work *works, int count)
{
	static struct ibv_recv_wr chain[BATCH];
	struct ibv_recv_wr *refused;
	for (int i = 0; i < count; i++)
		chain[i] = (struct ibv_recv_wr){ works[i].id, i + 1 < count ? chain + i + 1 : NULL, works[i].sges, works[i].count };
	int failed = shared ? ibv_post_srq_recv(p->srqs[index], chain, &refused) : ibv_post_recv(p->qps[index], chain, &refused);
	return failed ? refused - chain : count;
}

int peer_poll(struct peer *p, int count, struct ibv_wc *into) { return ibv_poll_cq(p->cq, count, into); }
int peer_arm(struct peer *p, int solicited) { return ibv_req_notify_cq(p->cq, solicited); }
int peer_resize(struct peer *p, int capacity) { return ibv_resize_cq(p->cq, capacity); }

int peer_take_event(struct peer *p)
{
	struct ibv_cq *cq;
	void *context;
	return ibv_get_cq_event(p->channel, &cq, &context);
}

/* The loops whose cost is measured. Each handles one burst, and returns how many it handled. */

/* Each caller has constants for `opcode`, `is_inline` and `batch`, as a program would. */
static inline __attribute__((always_inline)) int
send_extended(struct ibv_qp_ex *qp, const struct work *work, int opcode, int is_inline, int batch)
{
	const struct ibv_sge sge = work->sges[0];
	const uint64_t remote = work->remote;
	const uint32_t rkey = work->rkey;
	int failed = 0;
	for (int id = 0; id < BURST; id += batch) {
		ibv_wr_start(qp);
		for (int i = 0; i < batch; i++) {
			qp->wr_id = id + i;
			qp->wr_flags = IBV_SEND_SIGNALED;
			if (opcode == IBV_WR_SEND)
				ibv_wr_send(qp);
			else
				ibv_wr_rdma_write(qp, rkey, remote);
			if (is_inline)
				ibv_wr_set_inline_data(qp, (void *)sge.addr, sge.length);
			else
				ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
		}
		failed |= ibv_wr_complete(qp);
	}
	return failed ? 0 : BURST;
}

static __attribute__((noinline)) int burst_sends_extended(struct ibv_qp_ex *qp, struct work *work, int batch)
{
	if (work->flags & IBV_SEND_INLINE)
		return send_extended(qp, work, IBV_WR_SEND, 1, 1);
	if (work->opcode == IBV_WR_SEND)
		return send_extended(qp, work, IBV_WR_SEND, 0, 1);
	if (batch == 1)
		return send_extended(qp, work, IBV_WR_RDMA_WRITE, 0, 1);
	return send_extended(qp, work, IBV_WR_RDMA_WRITE, 0, CHAIN);
}

/* Polls `calls` times, `limit` to a call, and moves on by `step` completions after each. */
static inline __attribute__((always_inline)) int
poll_extended(struct ibv_cq_ex *cq, int calls, int limit, int step, struct ibv_wc *into)
{
	struct ibv_poll_cq_attr attr = { 0 };
	int found = 0;
	for (; calls; calls--, into += step) {
		if (ibv_start_poll(cq, &attr))
			continue;
		int count = 0;
		do {
			into[count].wr_id = cq->wr_id;
			into[count++].status = cq->status;
		} while (count < limit && !ibv_next_poll(cq));
		ibv_end_poll(cq);
		found += count;
	}
	return found;
}

int peer_burst_sends(struct peer *p, struct work *work, int batch)
{
	if (p->extended)
		return burst_sends_extended(ibv_qp_to_qp_ex(p->qps[0]), work, batch);
	struct ibv_qp *qp = p->qps[0];
	struct ibv_send_wr *chain = p->chain, *refused;
	int failed = 0;
	/* A case posts the same requests in every burst, so they are built once. */
	for (int i = chain->sg_list ? batch : 0; i < batch; i++) {
		describe(p, qp, work, chain + i, NULL);
		chain[i].next = i + 1 < batch ? chain + i + 1 : NULL;
	}
	if (batch == 1)
		for (int id = 0; id < BURST; id++) {
			chain[0].wr_id = id;
			failed |= ibv_post_send(qp, chain, &refused);
		}
	else
		for (int id = 0; id < BURST; id += CHAIN) {
			for (int i = 0; i < CHAIN; i++)
				chain[i].wr_id = id + i;
			failed |= ibv_post_send(qp, chain, &refused);
		}
	return failed ? 0 : BURST;
}

int peer_burst_receives(struct peer *p, struct work *work)
{
	struct ibv_qp *qp = p->qps[0];
	struct ibv_recv_wr wr = { .sg_list = work->sges, .num_sge = 1 }, *refused;
	int failed = 0;
	for (int id = 0; id < BURST; id++) {
		wr.wr_id = id;
		failed |= ibv_post_recv(qp, &wr, &refused);
	}
	return failed ? 0 : BURST;
}

int peer_burst_shared(struct peer *p, struct work *work)
{
	struct ibv_srq *srq = p->srqs[0];
	struct ibv_recv_wr *chain = p->receives, *refused;
	int failed = 0;
	for (int i = chain->sg_list ? CHAIN : 0; i < CHAIN; i++)
		chain[i] = (struct ibv_recv_wr){ 0, i + 1 < CHAIN ? chain + i + 1 : NULL, work->sges, 1 };
	for (int id = 0; id < BURST; id += CHAIN) {
		for (int i = 0; i < CHAIN; i++)
			chain[i].wr_id = id + i;
		failed |= ibv_post_srq_recv(srq, chain, &refused);
	}
	return failed ? 0 : BURST;
}

int peer_burst_successes(struct peer *p)
{
	struct ibv_cq *cq = p->cq;
	struct ibv_wc wc;
	int found = 0;
	if (p->extended) {
		for (int i = 0; i < BURST; i++)
			found += poll_extended(p->extended, 1, 1, 0, &wc) == 1 && wc.status == IBV_WC_SUCCESS;
		return found;
	}
	for (int i = 0; i < BURST; i++)
		found += ibv_poll_cq(cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS;
	return found;
}

int peer_burst_polls(struct peer *p, int limit, struct ibv_wc *into)
{
	if (p->extended && limit == 1)
		return poll_extended(p->extended, BURST, 1, 1, into);
	if (p->extended)
		return poll_extended(p->extended, BURST / CHAIN, CHAIN, CHAIN, into);
	struct ibv_cq *cq = p->cq;
	int found = 0;
	for (int at = 0; at < BURST; at += limit)
		found += ibv_poll_cq(cq, limit, into + at);
	return found;
}

int peer_burst_idle(struct peer *p, struct ibv_wc *into)
{
	if (p->extended)
		return poll_extended(p->extended, BURST, CHAIN, 0, into);
	struct ibv_cq *cq = p->cq;
	int found = 0;
	for (int i = 0; i < BURST; i++)
		found += ibv_poll_cq(cq, CHAIN, into);
	return found;
}
