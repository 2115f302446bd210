// The only code that differs between two versions of a simulated driver.
const int kSimulatedVersion = SIM_VERSION;
