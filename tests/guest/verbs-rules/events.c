/* Rules about completion queues, failures and asynchronous events. */
#include "rules.h"

#include <unistd.h>

/* Grows and shrinks a queue with entries in it or on their way, at each place in the ring. */
void resize(void)
{
	struct link link = open_link((struct shape){.sent_entries = 7});
	uint64_t posted = 0, polled = 0;

	for (int turn = 0; turn < 100; turn++) {
		while (posted - polled < 1u + turn % 6)
			ping(link, posted++);
		MUST(ibv_resize_cq(link.sent, (8 << (turn + 1) % 5) - 1));
		ping(link, posted++);
		while (posted - polled > turn % 3u)
			EXPECT(await_entry(link.sent, IBV_WC_SUCCESS).wr_id == polled++);
	}
	close_link(link);
}

void overrun(void)
{
	struct link link = open_link((struct shape){.sent_entries = 7});

	for (int id = 0; id < 9; id++)
		ping(link, id);
	EXPECT(await_event(&a, IBV_EVENT_CQ_ERR).element.cq == link.sent);
	EXPECT(await_event(&a, IBV_EVENT_QP_FATAL).element.qp == link.from);
	for (uint64_t id = 0; id < 7; id++)
		EXPECT(await_entry(link.sent, IBV_WC_SUCCESS).wr_id == id);
	close_link(link);
}

/* Requests from before and after a failure are flushed, and a reset makes the link as new. */
void flush(void)
{
	struct link link = open_link((struct shape){0});
	struct ibv_qp_attr now;

	for (int life = 0; life < 2; life++) {
		ping(link, 0);
		await_entry(link.sent, IBV_WC_SUCCESS);
		post_receive(link.to, 1);
		set_state(link.to, IBV_QPS_ERR);
		EXPECT(await_entry(link.received, IBV_WC_WR_FLUSH_ERR).wr_id == 1);
		post_receive(link.to, 2);
		EXPECT(await_entry(link.received, IBV_WC_WR_FLUSH_ERR).wr_id == 2);
		ping(link, 3);
		EXPECT(await_entry(link.sent, IBV_WC_RETRY_EXC_ERR).wr_id == 3);
		ping(link, 4);
		EXPECT(await_entry(link.sent, IBV_WC_WR_FLUSH_ERR).wr_id == 4);
		/* This also has bnxt_re take the failure's event, which would undo a reset under way. */
		MUST(ibv_query_qp(link.from, &now, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
		EXPECT(now.qp_state == IBV_QPS_ERR);
		set_state(link.from, IBV_QPS_RESET);
		set_state(link.to, IBV_QPS_RESET);
		connect_link(link, (struct shape){0});
	}
	close_link(link);
}

static void expect_flushed(struct ibv_cq *cq, uint64_t first, uint64_t end)
{
	struct ibv_wc entry;

	for (uint64_t id = first; id < end; id++)
		EXPECT(await_entry(cq, IBV_WC_WR_FLUSH_ERR).wr_id == id);
	usleep(50000);
	EXPECT(ibv_poll_cq(cq, 1, &entry) == 0);
}

/* Lists of requests that wait behind a failure are each flushed once, across the ring's end too. */
void chains(void)
{
	enum { LIST = 3, LISTS = 7 };
	struct link link = open_link((struct shape){0});
	struct ibv_send_wr list[LIST], *bad;

	for (uint64_t id = 0; id < LIST * LISTS; id++) {
		ping(link, id);
		await_entry(link.sent, IBV_WC_SUCCESS);
		post_receive(link.to, id);
	}
	set_state(link.to, IBV_QPS_ERR);
	expect_flushed(link.received, 0, LIST * LISTS);
	for (uint64_t first = 0; first < 2 * LIST * LISTS; first += LIST * LISTS) {
		for (uint64_t id = first; id < first + LIST * LISTS; id += LIST) {
			for (int i = 0; i < LIST; i++)
				list[i] = (struct ibv_send_wr){.wr_id = id + i, .opcode = IBV_WR_RDMA_WRITE,
							       .next = i + 1 < LIST ? &list[i + 1] : NULL};
			MUST(ibv_post_send(link.from, list, &bad));
		}
		if (!first)
			EXPECT(await_entry(link.sent, IBV_WC_RETRY_EXC_ERR).wr_id == 0);
		expect_flushed(link.sent, first ?: 1, first + LIST * LISTS);
	}
	close_link(link);
}

static void provoke(enum ibv_wr_opcode opcode, enum ibv_wc_status status, enum ibv_event_type type)
{
	struct link link = open_link((struct shape){0});
	struct ibv_sge sge = piece(&a, 0, 8);
	struct ibv_send_wr wr = {.opcode = opcode};

	wr.wr.rdma.remote_addr = (uintptr_t)b.bytes + BUFFER - 7;
	wr.wr.rdma.rkey = b.mr->rkey;
	post(link, wr, &sge);
	await_entry(link.sent, status);
	EXPECT(await_event(&b, type).element.qp == link.to);
	close_link(link);
}

void qp_events(void)
{
	struct link link = open_link((struct shape){.receiver_stays_in_rtr = true});
	struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
	struct ibv_wc entry;

	ping(link, 0);
	await_entry(link.sent, IBV_WC_SUCCESS);
	EXPECT(await_event(&b, IBV_EVENT_COMM_EST).element.qp == link.to);
	MUST(ibv_modify_qp(link.from, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
	EXPECT(await_event(&a, IBV_EVENT_SQ_DRAINED).element.qp == link.from);
	ping(link, 1);
	usleep(100000);
	MUST(ibv_poll_cq(link.sent, 1, &entry));
	set_state(link.from, IBV_QPS_RTS);
	EXPECT(await_entry(link.sent, IBV_WC_SUCCESS).wr_id == 1);
	close_link(link);

	/* The write runs past its region, and the queue pair allows no reads. */
	provoke(IBV_WR_RDMA_WRITE, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
	provoke(IBV_WR_RDMA_READ, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
}

void srq_events(void)
{
	struct ibv_srq *srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {7, 1, 0}});
	EXPECT(srq);
	struct link link = open_link((struct shape){.srq = srq});
	struct ibv_srq_attr limit;

	for (int id = 0; id < 5; id++)
		post_receive(link.to, id);
	MUST(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 3}, IBV_SRQ_LIMIT));
	for (uint64_t id = 0; id < 5; id++) {
		post(link, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, NULL);
		await_entry(link.sent, IBV_WC_SUCCESS);
		EXPECT(await_entry(link.received, IBV_WC_SUCCESS).wr_id == id);
		MUST(ibv_query_srq(srq, &limit));
		EXPECT(limit.srq_limit == (id < 2 ? 3 : 0));
	}
	EXPECT(await_event(&b, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq == srq);
	post(link, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, NULL);
	await_entry(link.sent, IBV_WC_RNR_RETRY_EXC_ERR);
	set_state(link.to, IBV_QPS_ERR);
	EXPECT(await_event(&b, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == link.to);
	close_link(link);
	MUST(ibv_destroy_srq(srq));
}

static void load_alternate(struct ibv_qp *qp, const struct side *side, uint16_t lid)
{
	struct ibv_qp_attr path = {
		.alt_ah_attr = {.dlid = lid, .sl = 1, .port_num = side->port},
		.alt_port_num = side->port, .alt_timeout = 14, .path_mig_state = IBV_MIG_REARM,
	};

	MUST(ibv_modify_qp(qp, &path, IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
}

/* Gives `b` an alternate path to `lid`, and sends from `a` on its own alternate path. */
static struct link migrate(uint16_t lid)
{
	struct link link = open_link((struct shape){0});
	struct ibv_qp_attr state = {.path_mig_state = IBV_MIG_MIGRATED};

	load_alternate(link.from, &a, b.lid);
	load_alternate(link.to, &b, lid);
	ping(link, 0);
	await_entry(link.sent, IBV_WC_SUCCESS);
	MUST(ibv_modify_qp(link.from, &state, IBV_QP_PATH_MIG_STATE));
	ping(link, 1);
	return link;
}

/* One end moves to its alternate path, and the other follows if its own leads there. */
void migration(void)
{
	struct link link = migrate(a.lid + 100);
	struct ibv_qp_attr state;

	await_entry(link.sent, IBV_WC_RETRY_EXC_ERR);
	EXPECT(await_event(&b, IBV_EVENT_PATH_MIG_ERR).element.qp == link.to);
	struct link good = migrate(a.lid);

	await_entry(good.sent, IBV_WC_SUCCESS);
	EXPECT(await_event(&b, IBV_EVENT_PATH_MIG).element.qp == good.to);
	MUST(ibv_query_qp(good.to, &state, IBV_QP_AV, &(struct ibv_qp_init_attr){0}));
	EXPECT(state.ah_attr.sl == 1 && state.path_mig_state == IBV_MIG_MIGRATED);
	close_link(good);
	close_link(link);
}
