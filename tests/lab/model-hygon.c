// Hygon's additions to the HSA runtime. The rest comes from AMD's, which this library is linked to.
#include <hsa/hsa.h>
#include <stdlib.h>

// Two links join neighbouring cards, and none joins the others.
hsa_status_t hsa_ext_get_xhcl_link_count(hsa_agent_t from, hsa_agent_t to, uint32_t *count) {
    uint32_t first, second;
    hsa_status_t status = hsa_agent_get_info(from, HSA_AGENT_INFO_NODE, &first)
                       ?: hsa_agent_get_info(to, HSA_AGENT_INFO_NODE, &second);
    if (status == HSA_STATUS_SUCCESS) *count = first + 1 == second || second + 1 == first ? 2 : 0;
    return status;
}

// Their contract is not published, so any call is a bug.
#ifndef OLD
void hsa_ext_create_sdma_group_queue(void) { abort(); }
void hsa_ext_destroy_sdma_group_queue(void) { abort(); }
void hsa_ext_submit_sdma_task(void) { abort(); }
#endif
