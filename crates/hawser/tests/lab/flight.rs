use serde_json::Value;

use crate::support::Workspace;

#[test]
fn the_simulated_flight_follows_its_seed() {
    let workspace = Workspace::new();
    let fly =
        |seed| serde_json::from_str::<Value>(&workspace.succeed(&format!("lab flight --json --seed {seed}"))).unwrap();
    let flight = fly(7);
    assert_eq!((&flight["version"], &flight["link_losses"]), (&1.into(), &163.into()));
    let [bond, mlppp] = [0, 1].map(|system| flight["systems"][system]["image_mean_s"].as_f64().unwrap());
    assert!(bond < mlppp, "{flight}");
    assert_eq!(fly(7), flight);
    assert_ne!(fly(8)["systems"], flight["systems"]);
}

#[test]
fn the_flight_is_printed_beside_the_real_one_even_on_hopeless_links() {
    let printed = Workspace::new().succeed("lab flight --loss 50% --jitter 10s");
    assert!(printed.contains("drawn from seed 1") && printed.contains("NASA's flight"), "{printed}");
    assert!(Workspace::new().fail("lab flight --loss 90%").contains("at most 50%"));
}
