// Stands for libibverbs on an mlx5 card that reads into a GPU, within one thread of one process.
//
// Memory that is pinned for local writes must be whole pages, and the CPU faults on it while it is
// registered. Only signalled work completes. On a queue pair that signals all work, a read of up to
// 32 bytes arrives inside its completion, and polling copies it to the target with the CPU.

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_query_port
#define NEW(type) ((type *)calloc(1, sizeof(type)))
#define SCATTERED 32

// It holds one completion at a time.
struct queue {
    struct ibv_cq cq;
    int is_ready;
    uint64_t work;
    void *target;
    size_t scattered;
    char bytes[SCATTERED];
};

struct pair {
    struct ibv_qp qp;
    int signals_all;
};

static struct ibv_device devices[] = {{.name = "rxe0"}, {.name = "rxe1"}};
static struct ibv_device *list[] = {devices, devices + 1, NULL};

static void protect(uint64_t address, size_t len, int protection) {
    size_t offset = address % sysconf(_SC_PAGESIZE);
    if (mprotect((void *)(address - offset), len + offset, protection)) abort();
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **bad) {
    struct queue *queue = (struct queue *)qp->send_cq;
    struct ibv_sge *to = work->sg_list;
    int signals_all = ((struct pair *)qp)->signals_all;
    if (work->opcode != IBV_WR_RDMA_READ || queue->is_ready) return EINVAL;
    queue->scattered = signals_all && to->length <= SCATTERED ? to->length : 0;
    queue->target = (void *)to->addr;
    queue->work = work->wr_id;
    queue->is_ready = signals_all || work->send_flags & IBV_SEND_SIGNALED;
    protect(to->addr, to->length, PROT_READ | PROT_WRITE);
    void *from = (void *)work->wr.rdma.remote_addr;
    memcpy(queue->scattered ? queue->bytes : queue->target, from, to->length);
    protect(to->addr, to->length, PROT_NONE);
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *ended) {
    struct queue *queue = (struct queue *)cq;
    if (!queue->is_ready) return 0;
    memcpy(queue->target, queue->bytes, queue->scattered);
    *ended = (struct ibv_wc){.wr_id = queue->work, .status = IBV_WC_SUCCESS};
    queue->is_ready = 0;
    return 1;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited) { return 0; }

struct ibv_device **ibv_get_device_list(int *count) { return *count = 2, list; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = NEW(struct ibv_context);
    context->cmd_fd = context->async_fd = -1;
    context->ops.post_send = post_send;
    context->ops.poll_cq = poll_cq;
    context->ops.req_notify_cq = req_notify_cq;
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
    device->phys_port_cnt = 1;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *port) {
    ((struct ibv_port_attr *)port)->max_msg_sz = 1 << 30;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room,
                             uint32_t flags, size_t size) {
    *table = (struct ibv_gid_entry){.gid.raw = {[10] = 255, 255, 127, 0, 0, 1}, .port_num = 1};
    return 1;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t len, uint64_t iova,
                                unsigned access) {
    struct ibv_mr *region = NEW(struct ibv_mr);
    if (access & IBV_ACCESS_LOCAL_WRITE) {
        region->addr = address;
        region->length = len;
        protect((uint64_t)address, len, PROT_NONE);
    }
    return region;
}

int ibv_dereg_mr(struct ibv_mr *region) {
    if (region->addr) protect((uint64_t)region->addr, region->length, PROT_READ | PROT_WRITE);
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = NEW(struct ibv_comp_channel);
    channel->fd = eventfd(0, EFD_CLOEXEC);
    return channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    return &NEW(struct queue)->cq;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    struct pair *pair = NEW(struct pair);
    pair->qp.send_cq = wanted->send_cq;
    pair->signals_all = wanted->sq_sig_all;
    return &pair->qp;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    return errno = EAGAIN, -1;
}

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd); }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return "failed"; }
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int fields) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd); }
int ibv_destroy_qp(struct ibv_qp *qp) { return 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *pd) { return 0; }
int ibv_close_device(struct ibv_context *context) { return 0; }
void ibv_free_device_list(struct ibv_device **devices) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
