/* Making, using and closing a link. */
#include "rules.h"

#include <stdio.h>
#include <unistd.h>

enum { DEPTH = 32 };

static struct ibv_qp *create(const struct side *side, struct ibv_cq **cq, int entries,
			     struct shape shape)
{
	EXPECT(*cq = ibv_create_cq(side->context, entries, NULL, NULL, 0));
	struct ibv_qp_init_attr init = {
		.send_cq = *cq, .recv_cq = *cq, .srq = side == &b ? shape.srq : NULL,
		.cap = {DEPTH, DEPTH, 2, 1, shape.inline_bytes},
		.qp_type = shape.datagram ? IBV_QPT_UD : IBV_QPT_RC,
	};
	struct ibv_qp *qp = ibv_create_qp(side->pd, &init);

	EXPECT(qp);
	return qp;
}

static void connect_qp(struct ibv_qp *qp, const struct side *side, uint32_t peer,
		       struct ibv_ah_attr route, bool sends)
{
	const int masks[][2] = {
		{IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		 IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY},
		{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER, 0},
		{IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		 IBV_QP_MAX_QP_RD_ATOMIC, IBV_QP_SQ_PSN},
	};

	route.port_num = side->port;
	struct ibv_qp_attr attributes = {
		.port_num = side->port, .qkey = QKEY, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = route, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer, .rq_psn = 0xfffff0, .sq_psn = 0xfffff0, .min_rnr_timer = 1,
		.max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 14, .retry_cnt = 2,
	};

	for (int step = 0; step < 2 + sends; step++) {
		attributes.qp_state = IBV_QPS_INIT + step;
		MUST(ibv_modify_qp(qp, &attributes,
				   IBV_QP_STATE | masks[step][qp->qp_type == IBV_QPT_UD]));
	}
}

void connect_link(struct link link, struct shape shape)
{
	connect_qp(link.from, &a, link.to->qp_num, b.route, true);
	connect_qp(link.to, &b, link.from->qp_num, a.route, !shape.receiver_stays_in_rtr);
}

struct link open_link(struct shape shape)
{
	struct link link;

	link.from = create(&a, &link.sent, shape.sent_entries ?: 2 * DEPTH, shape);
	link.to = create(&b, &link.received, 2 * DEPTH, shape);
	connect_link(link, shape);
	return link;
}

void close_link(struct link link)
{
	MUST(ibv_destroy_qp(link.from) || ibv_destroy_qp(link.to));
	MUST(ibv_destroy_cq(link.sent) || ibv_destroy_cq(link.received));
}

void set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	MUST(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

struct ibv_sge piece(const struct side *side, uint32_t offset, uint32_t length)
{
	return (struct ibv_sge){(uintptr_t)side->bytes + offset, length, side->mr->lkey};
}

void post(struct link link, struct ibv_send_wr wr, struct ibv_sge *sge)
{
	struct ibv_send_wr *bad;

	wr.sg_list = sge;
	wr.num_sge = wr.num_sge ?: sge != NULL;
	wr.send_flags |= IBV_SEND_SIGNALED;
	MUST(ibv_post_send(link.from, &wr, &bad));
}

void ping(struct link link, uint64_t id)
{
	post(link, (struct ibv_send_wr){.wr_id = id, .opcode = IBV_WR_RDMA_WRITE}, NULL);
}

void post_receive(struct ibv_qp *qp, uint64_t id)
{
	struct ibv_sge sge = piece(&b, 0, BUFFER);
	struct ibv_recv_wr *bad, wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1};

	MUST(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad));
}

struct ibv_wc await_entry(struct ibv_cq *cq, enum ibv_wc_status status)
{
	struct ibv_wc entry;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &entry)))
		usleep(100);
	EXPECT(found == 1);
	if (entry.status != status)
		failed(__FILE__, __LINE__, ibv_wc_status_str(status));
	return entry;
}

struct ibv_async_event await_event(const struct side *side, enum ibv_event_type type)
{
	struct ibv_async_event event;

	MUST(ibv_get_async_event(side->context, &event));
	ibv_ack_async_event(&event);
	printf("event: %s\n", ibv_event_type_str(event.event_type));
	if (event.event_type != type)
		failed(__FILE__, __LINE__, ibv_event_type_str(type));
	return event;
}
