//! Agreement with tshark: always on made files, and also on every file in `captures/` and `ppp/` under the folder
//! that `HAWSER_TEST_DATA` names.

use std::path::{Path, PathBuf};

use hawser_capture::Input;
use hawser_capture::mptcp::Analysis;

use crate::support::files::{Saved, connections, frames};
use crate::support::serial::{Fate, Line, datagram};
use crate::support::tshark;
use crate::support::wire::{Session, transfer};

fn public_files(kind: &str) -> Vec<PathBuf> {
    let Some(folder) = std::env::var_os("HAWSER_TEST_DATA") else { return Vec::new() };
    let files = Path::new(&folder).join(kind).read_dir().expect("HAWSER_TEST_DATA holds captures/ and ppp/");
    files.map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn connections_subflows_packets_and_bytes_agree_with_tshark() {
    if !testkit::has_programs(&["tshark"]) {
        return;
    }
    let made = [0, 1].map(|version| Saved::new(&transfer(&Session::new(version, 1), 10).pcap()));
    for path in made.iter().map(|file| file.path().to_owned()).chain(public_files("captures")) {
        let mut expected = tshark::census(&path);
        if path.ends_with("mptcp-v0-two-ends-server.pcapng") {
            // Two ACKs overtook their subflow's SYN. tshark makes a connection of them and the resets they drew.
            let [packets, frame_bytes, _] = expected.remove(1)[0];
            expected[0][2][0] += packets;
            expected[0][2][1] += frame_bytes;
        }
        let analysis = Analysis::of(&Input::new(&path)).unwrap();
        assert_eq!(tshark::our_census(&connections(&analysis)), expected, "{}", path.display());
        assert_eq!(analysis.warnings, [""; 0], "{}", path.display());
    }
}

#[test]
fn frames_agree_with_tshark() {
    if !testkit::has_programs(&["tshark"]) {
        return;
    }
    let mut line = Line::new(7);
    line.negotiate(0, false);
    for id in 0..30 {
        let fate = [Fate::Delivered, Fate::Lost, Fate::Damaged][usize::from(id) % 3];
        line.send(20 + u32::from(id) * 300, usize::from(id) % 2, &datagram(id, 100), fate);
    }
    let made = line.ends.map(|end| end.save());
    for file in &made {
        let listed = frames(file.path());
        let ours = listed["frames"].as_array().unwrap().iter().map(|frame| {
            let flag = |condition: bool| u8::from(condition).to_string();
            let time = format!("{:.1}00000000", frame["time"].as_f64().unwrap());
            vec![time, flag(frame["direction"] == "received"), flag(frame["status"] == "good")]
        });
        let theirs =
            tshark::frame_fields(file.path(), "frame", &["frame.time_epoch", "frame.p2p_dir", "ppp.fcs.status"]);
        assert_eq!(ours.collect::<Vec<_>>(), theirs);
    }
    for path in public_files("ppp") {
        let count = frames(&path)["frames"].as_array().unwrap().len();
        assert_eq!(count, tshark::frame_fields(&path, "frame", &["frame.number"]).len(), "{}", path.display());
    }
}
