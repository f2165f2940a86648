/* Rules about where bytes go. */
#include "rules.h"

#include <stdlib.h>
#include <sys/mman.h>

static const struct ibv_send_wr SEND = {.opcode = IBV_WR_SEND};

static void scramble(uint8_t *bytes, size_t length)
{
	while (length--)
		bytes[length] = random();
}

/* At each stride, long and short requests take turns in the same slots of the ring. */
void inline_lengths(void)
{
	const uint32_t limits[] = {28, 88, 208, 448, 912};
	/* No query tells the largest request that a card takes. */
	const uint32_t allowed = atoi(getenv("MOST_INLINE") ?: "912");

	for (uint32_t stride = 0, most = 0; most < allowed; stride++) {
		most = limits[stride] < allowed ? limits[stride] : allowed;
		struct link link = open_link((struct shape){.inline_bytes = most});

		for (uint32_t turn = 0; turn <= most; turn++) {
			uint32_t length = turn * 59 % (most + 1), head = length / 3;
			struct ibv_sge pieces[] = {piece(&a, 0, head), piece(&a, head, length - head)};
			struct ibv_send_wr wr = SEND;

			wr.send_flags = IBV_SEND_INLINE;
			wr.num_sge = 2;
			scramble(a.bytes, length);
			post_receive(link.to, turn);
			post(link, wr, pieces);
			await_entry(link.sent, IBV_WC_SUCCESS);
			EXPECT(await_entry(link.received, IBV_WC_SUCCESS).byte_len == length);
			MUST(memcmp(a.bytes, b.bytes, length));
		}
		close_link(link);
	}
}

/* The kernel gives a region the largest pages that its memory allows. */
void huge_pages(void)
{
	enum { HUGE = 2 << 20, LEAD = 12345, LENGTH = 5000 };
	uint8_t *memory = mmap(NULL, 2 * HUGE, PROT_READ | PROT_WRITE,
			       MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
	EXPECT(memory != MAP_FAILED);
	struct ibv_mr *mr = ibv_reg_mr(b.pd, memory + LEAD, 2 * HUGE - 2 * LEAD,
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
	EXPECT(mr);
	struct link link = open_link((struct shape){0});
	struct ibv_sge sge = piece(&a, 1, LENGTH);
	const size_t offsets[] = {LEAD, HUGE - 777, 2 * HUGE - LEAD - LENGTH};

	for (int turn = 0; turn < 3; turn++) {
		uint8_t *target = memory + offsets[turn];

		scramble(a.bytes, BUFFER);
		post(link, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE,
						.wr.rdma = {(uintptr_t)target, mr->rkey}}, &sge);
		await_entry(link.sent, IBV_WC_SUCCESS);
		MUST(memcmp(a.bytes + 1, target, LENGTH) || target[-1] || target[LENGTH]);
	}
	close_link(link);
	MUST(ibv_dereg_mr(mr) || munmap(memory, 2 * HUGE));
}

/* Enough queue pairs that the kernel maps more context memory, and takes it back. */
void many_queues(void)
{
	enum { COUNT = 1100 };
	static struct ibv_qp *fillers[COUNT];
	struct ibv_cq *cq = ibv_create_cq(a.context, 1, NULL, NULL, 0);
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC,
	};

	for (int index = 0; index < COUNT; index++)
		EXPECT(fillers[index] = ibv_create_qp(a.pd, &init));
	struct link link = open_link((struct shape){0});

	for (int index = 0; index < COUNT; index++)
		MUST(ibv_destroy_qp(fillers[index]));
	ping(link, 0);
	await_entry(link.sent, IBV_WC_SUCCESS);
	close_link(link);
	MUST(ibv_destroy_cq(cq));
}

static union ibv_gid group(uint32_t number)
{
	uint64_t spread = number * 0x9e3779b97f4a7c15;

	return (union ibv_gid){.global = {htobe64(0xff12ull << 48), spread}};
}

/* Enough groups that some share a hash. Only those that are still attached get their datagram. */
void multicast(void)
{
	enum { GROUPS = 500, LID = 0xc001 };
	struct link link = open_link((struct shape){.datagram = true});
	struct ibv_ah_attr route = {.dlid = LID, .is_global = 1, .port_num = a.port};
	struct ibv_sge sge = piece(&a, 0, 100);
	union ibv_gid *gid = &route.grh.dgid;

	for (uint32_t number = 0; number < GROUPS; number++) {
		*gid = group(number);
		MUST(ibv_attach_mcast(link.to, gid, LID));
	}
	for (uint32_t number = 0; number < GROUPS; number += 2) {
		*gid = group(number);
		MUST(ibv_detach_mcast(link.to, gid, LID));
	}
	for (uint32_t number = 0; number < GROUPS; number++) {
		struct ibv_send_wr wr = {.opcode = IBV_WR_SEND_WITH_IMM, .imm_data = number};

		*gid = group(number);
		EXPECT(wr.wr.ud.ah = ibv_create_ah(a.pd, &route));
		wr.wr.ud.remote_qpn = 0xffffff;
		wr.wr.ud.remote_qkey = QKEY;
		if (number % 2 == 0)
			post_receive(link.to, number);
		post(link, wr, &sge);
		await_entry(link.sent, IBV_WC_SUCCESS);
		MUST(ibv_destroy_ah(wr.wr.ud.ah));
		if (number % 2 == 0)
			continue;
		struct ibv_wc entry = await_entry(link.received, IBV_WC_SUCCESS);

		EXPECT(entry.imm_data == number && entry.wc_flags & IBV_WC_GRH);
		EXPECT(entry.src_qp == link.from->qp_num && entry.slid == a.lid);
		MUST(memcmp(&((struct ibv_grh *)b.bytes)->dgid, gid, sizeof(*gid)));
	}
	/* Not sooner, or each group would be first in its chain when its turn came. */
	for (uint32_t number = 1; number < GROUPS; number += 2) {
		*gid = group(number);
		MUST(ibv_detach_mcast(link.to, gid, LID));
	}
	close_link(link);
}
