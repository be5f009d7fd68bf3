use std::net::UdpSocket;
use std::process::Stdio;

use testkit::Process;

use crate::support::Workspace;

#[test]
fn a_router_records_against_its_hub_a_trace_that_the_lab_reads() {
    let workspace = Workspace::new();
    let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    workspace.succeed("init --endpoint 127.0.0.1:4433 --config hub.toml --state-dir state");
    workspace.write("hub.toml", workspace.read("hub.toml") + "\n[listen]\naddress = '127.0.0.1:4433'\n");
    workspace.write("router.toml", workspace.succeed("invite boat --config hub.toml --state-dir state"));
    let mut responder = workspace.command(&format!("lab record --config hub.toml --port {port}"));
    let _responder = Process::spawn(responder.stdout(Stdio::null())).unwrap();
    for way in ["", " --up"] {
        workspace
            .succeed(&format!("lab record --config router.toml --port {port} --duration 1s --output link.csv{way}"));
        assert!(workspace.read("link.csv").starts_with("# hawser trace version 1\n"));
        let read = workspace.succeed("lab trace link.csv");
        assert!(read.contains("length           1.") && !read.contains(" 0 Mbit/s"), "{read}");
    }
    assert!(workspace.fail("lab record --config router.toml").contains("--output"));
}
