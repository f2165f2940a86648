/* Sets up the queues through libibverbs, posts to them and polls them. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

/* Shallow queues, so that a short run wraps each ring several times. */
enum { DEPTH = 8, QKEY = 0x11111111, INLINE = 64 };
enum { RETRIES = 7, RNR_TIMER = 12 };

#define CREATED(call) ({ __auto_type made = (call); if (!made) fail(#call ": %m"); made; })
#define MUST(call) do { int error = (call); if (error) fail(#call ": %s", strerror(error)); } while (0)

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **all = CREATED(ibv_get_device_list(NULL)), **device = all;

	while (*device && name && strcmp(name, ibv_get_device_name(*device)))
		device++;
	if (!*device)
		fail("no RDMA device %s", name ?: "at all");
	struct ibv_context *context = CREATED(ibv_open_device(*device));

	ibv_free_device_list(all);
	return context;
}

static unsigned remote_access(const struct options *options)
{
	if (options->transport == UD)
		return 0;
	if (options->transport == UC)
		return IBV_ACCESS_REMOTE_WRITE;
	return IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
	       (options->no_atomics ? 0 : IBV_ACCESS_REMOTE_ATOMIC);
}

/* calloc's memory is not page-aligned, which makes the card deal with an offset into a page. */
static struct region new_region(struct ibv_pd *pd, size_t size, unsigned access)
{
	struct region region = { CREATED(calloc(1, size)), CREATED(calloc(1, size)), NULL };

	region.mr = CREATED(ibv_reg_mr(pd, region.bytes, size, IBV_ACCESS_LOCAL_WRITE | access));
	return region;
}

static void free_region(struct region *region)
{
	MUST(ibv_dereg_mr(region->mr));
	free(region->bytes);
	free(region->expected);
}

static void create_xrc_receiver(struct end *end)
{
	struct ibv_xrcd_init_attr domain = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = -1,
		.oflags = O_CREAT,
	};

	end->xrcd = CREATED(ibv_open_xrcd(end->context, &domain));
	struct ibv_srq_init_attr_ex srq = {
		.attr = { .max_wr = DEPTH, .max_sge = MAX_PIECES },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_PD,
		.srq_type = IBV_SRQT_XRC,
		.pd = end->pd,
		.xrcd = end->xrcd,
		.cq = end->recv_cq,
	};
	struct ibv_qp_init_attr_ex qp = {
		.qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_INIT_ATTR_XRCD,
		.xrcd = end->xrcd,
	};

	end->srq = CREATED(ibv_create_srq_ex(end->context, &srq));
	MUST(ibv_get_srq_num(end->srq, &end->local.srqn));
	end->recv_qp = CREATED(ibv_create_qp_ex(end->context, &qp));
}

static void create_queue_pairs(struct end *end)
{
	static const enum ibv_qp_type types[] = {
		[RC] = IBV_QPT_RC, [UC] = IBV_QPT_UC, [UD] = IBV_QPT_UD, [XRC] = IBV_QPT_XRC_SEND
	};
	bool xrc = end->options.transport == XRC;
	struct ibv_qp_init_attr_ex qp = {
		.send_cq = end->send_cq,
		.recv_cq = xrc ? NULL : end->recv_cq,
		.cap = { .max_send_wr = DEPTH, .max_send_sge = MAX_PIECES, .max_inline_data = INLINE,
			 .max_recv_wr = xrc ? 0 : DEPTH, .max_recv_sge = xrc ? 0 : MAX_PIECES },
		.qp_type = types[end->options.transport],
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = end->pd,
	};

	end->send_qp = end->recv_qp = CREATED(ibv_create_qp_ex(end->context, &qp));
	end->max_inline = qp.cap.max_inline_data;
	if (xrc)
		create_xrc_receiver(end);
}

void queues_open(struct end *end)
{
	const struct options *options = &end->options;
	struct endpoint *local = &end->local;
	struct ibv_port_attr port;

	end->context = open_device(options->device);
	MUST(ibv_query_port(end->context, options->ib_port, &port));
	if (port.state != IBV_PORT_ACTIVE)
		fail("port %d is %s", options->ib_port, ibv_port_state_str(port.state));
	if (options->gid_index < 0 && port.link_layer == IBV_LINK_LAYER_ETHERNET)
		fail("an Ethernet port needs --gid-index");
	if (options->gid_index >= 0 &&
	    ibv_query_gid(end->context, options->ib_port, options->gid_index, &local->gid))
		fail("port %d has no GID %d", options->ib_port, options->gid_index);

	end->pd = CREATED(ibv_alloc_pd(end->context));
	end->send_cq = CREATED(ibv_create_cq(end->context, DEPTH, NULL, NULL, 0));
	end->recv_cq = CREATED(ibv_create_cq(end->context, DEPTH, NULL, NULL, 0));
	end->shared = new_region(end->pd, 2 * options->size, remote_access(options));
	end->own = new_region(end->pd, 2 * options->size, 0);
	end->header = new_region(end->pd, UD_HEADER, 0);
	create_queue_pairs(end);

	local->lid = port.lid;
	local->mtu = 128 << port.active_mtu;
	local->send_qpn = end->send_qp->qp_num;
	local->recv_qpn = end->recv_qp->qp_num;
	/* Near the top, so that the 24-bit PSN wraps during the run. */
	local->psn = options->host ? 0xffffe0 : 0xffffc0;
	local->address = (uintptr_t)end->shared.bytes;
	local->rkey = end->shared.mr->rkey;
	local->size = end->shared.mr->length;
}

static struct ibv_ah_attr path_to_peer(const struct end *end)
{
	const union ibv_gid *gid = &end->remote.gid;
	int source = end->options.gid_index;

	return (struct ibv_ah_attr){
		.dlid = end->remote.lid,
		.port_num = end->options.ib_port,
		.is_global = gid->global.subnet_prefix || gid->global.interface_id,
		.grh = { .dgid = *gid, .sgid_index = source < 0 ? 0 : source, .hop_limit = 64 },
	};
}

/* Takes `qp` to ready-to-send. An XRC receive QP stops at ready-to-receive. */
static void bring_up(struct end *end, struct ibv_qp *qp, uint32_t remote_qpn)
{
	const int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	const int responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int requester =
		IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	enum ibv_qp_type type = qp->qp_type;
	int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT |
		      (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
	int to_rtr = (type == IBV_QPT_UD ? 0 : path) |
		     (type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV ? responder : 0);
	int to_rts = IBV_QP_SQ_PSN | (type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND ? requester : 0);
	struct ibv_qp_attr attr = {
		.port_num = end->options.ib_port,
		.qkey = QKEY,
		.qp_access_flags = remote_access(&end->options),
		.ah_attr = path_to_peer(end),
		.path_mtu = __builtin_ctz(end->mtu / 128),
		.dest_qp_num = remote_qpn,
		.rq_psn = end->remote.psn,
		.sq_psn = end->local.psn,
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.min_rnr_timer = RNR_TIMER,
		.timeout = end->options.ack_timeout,
		.retry_cnt = RETRIES,
		.rnr_retry = RETRIES,
	};

	attr.qp_state = IBV_QPS_INIT;
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_init));
	attr.qp_state = IBV_QPS_RTR;
	MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_rtr));
	attr.qp_state = IBV_QPS_RTS;
	if (type != IBV_QPT_XRC_RECV)
		MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_rts));
}

void queues_connect(struct end *end)
{
	struct ibv_ah_attr path = path_to_peer(end);

	end->mtu = end->local.mtu < end->remote.mtu ? end->local.mtu : end->remote.mtu;
	bring_up(end, end->send_qp, end->remote.recv_qpn);
	if (end->options.transport == XRC)
		bring_up(end, end->recv_qp, end->remote.send_qpn);
	if (end->options.transport == UD)
		end->ah = CREATED(ibv_create_ah(end->pd, &path));
}

void queues_close(struct end *end)
{
	MUST(ibv_destroy_qp(end->send_qp));
	if (end->options.transport == XRC) {
		MUST(ibv_destroy_qp(end->recv_qp));
		MUST(ibv_destroy_srq(end->srq));
		MUST(ibv_close_xrcd(end->xrcd));
	}
	if (end->ah)
		MUST(ibv_destroy_ah(end->ah));
	free_region(&end->header);
	free_region(&end->own);
	free_region(&end->shared);
	MUST(ibv_destroy_cq(end->recv_cq));
	MUST(ibv_destroy_cq(end->send_cq));
	MUST(ibv_dealloc_pd(end->pd));
	MUST(ibv_close_device(end->context));
}

bool keep_waiting(const struct end *end, double *deadline)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	double now = time.tv_sec + time.tv_nsec / 1e9;

	if (!*deadline)
		*deadline = now + end->options.timeout;
	usleep(100);
	return now < *deadline;
}

static struct ibv_wc await(struct end *end, struct ibv_cq *cq, uint64_t id, const char *what)
{
	double deadline = 0;
	struct ibv_wc wc;
	int found;

	while (!(found = ibv_poll_cq(cq, 1, &wc)))
		if (!keep_waiting(end, &deadline))
			fail("%s %" PRIu64 " did not complete in %d s", what, id, end->options.timeout);
	if (found < 0)
		fail("cannot poll for %s %" PRIu64, what, id);
	if (wc.status != IBV_WC_SUCCESS)
		fail("%s %" PRIu64 " failed: %s", what, id, ibv_wc_status_str(wc.status));
	if (wc.wr_id != id)
		fail("%s %" PRIu64 " completed as %" PRIu64, what, id, wc.wr_id);
	return wc;
}

/* Cuts a range into at most `pieces` SGEs. None is empty: some cards read a length of 0 as 2 GiB. */
static int split(struct ibv_sge *list, const struct region *region, uint32_t offset,
		 uint32_t length, int pieces)
{
	int count = 0;

	for (; length; pieces--) {
		uint32_t piece = (length + pieces - 1) / pieces;

		list[count++] =
			(struct ibv_sge){ (uintptr_t)region->bytes + offset, piece, region->mr->lkey };
		offset += piece;
		length -= piece;
	}
	return count;
}

void post_receive(struct end *end, uint32_t offset, uint32_t length)
{
	struct ibv_sge list[MAX_PIECES];
	struct ibv_recv_wr wr = { .wr_id = end->receives_posted++, .sg_list = list }, *refused;

	if (end->options.transport == UD)
		wr.num_sge = split(list, &end->header, 0, UD_HEADER, 1);
	wr.num_sge += split(list + wr.num_sge, &end->shared, offset, length, 1 + wr.wr_id % 2);
	if (end->srq)
		MUST(ibv_post_srq_recv(end->srq, &wr, &refused));
	else
		MUST(ibv_post_recv(end->recv_qp, &wr, &refused));
}

struct ibv_wc await_receive(struct end *end)
{
	return await(end, end->recv_cq, end->receives_done++, "receive");
}

struct ibv_wc perform(struct end *end, struct ibv_send_wr wr, uint32_t offset, uint32_t length,
		      int pieces)
{
	struct ibv_sge list[MAX_PIECES];
	struct ibv_send_wr *refused;

	wr.wr_id = end->sends++;
	wr.sg_list = list;
	wr.num_sge = split(list, &end->own, offset, length, pieces);
	wr.send_flags |= IBV_SEND_SIGNALED;
	if (end->options.transport == XRC)
		wr.qp_type.xrc.remote_srqn = end->remote.srqn;
	if (end->options.transport == UD) {
		wr.wr.ud.ah = end->ah;
		wr.wr.ud.remote_qpn = end->remote.recv_qpn;
		wr.wr.ud.remote_qkey = QKEY;
	}
	MUST(ibv_post_send(end->send_qp, &wr, &refused));
	return await(end, end->send_cq, wr.wr_id, "request");
}
