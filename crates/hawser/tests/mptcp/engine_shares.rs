//! One device cannot take what the others need.

use testkit::*;

use crate::support::*;

#[test]
fn a_guest_that_fills_the_routers_tables_gives_way() {
    let Some(site) = Site::with_links(1) else { return };
    let (_hub, router) = start_engine(&site, "[limits]\nflows = 40");
    router.write_config(&router.read_config().replace("\"lan0\"", "\"lan0\", \"guest0\""));
    router.run(&["reload"]);
    site.assert_a_greedy_guest_displaces_nobody(60);
}

#[test]
fn the_memory_limit_bounds_the_kernels_buffers() {
    let Some(site) = Site::with_links(1) else { return };
    let _daemons = start_engine(&site, "[limits]\nmemory = \"2 MB\"");
    site.assert_stalled_uploads_fit(20, 8_000_000);
}
