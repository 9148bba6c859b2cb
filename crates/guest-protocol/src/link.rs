//! The link between a guest and its network namespace.
//!
//! Its addresses are the same for every VM, so a snapshot needs no rewriting. Snapshots hold them, so they are fixed.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

pub const GATEWAY: End = End { address: Ipv4Addr::new(169, 254, 77, 1), mac: [0x02, 0xAE, 0, 0, 0, 1] };
pub const GUEST: End = End { address: Ipv4Addr::new(169, 254, 77, 2), mac: [0x02, 0xAE, 0, 0, 0, 2] };
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 252);

#[derive(Clone, Copy)]
pub struct End {
    pub address: Ipv4Addr,
    pub mac: [u8; 6],
}

impl End {
    pub fn mac_text(self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }
}

/// A network interface of the calling thread's namespace.
pub struct Interface {
    socket: OwnedFd,
    name: [libc::c_char; libc::IFNAMSIZ],
}

impl Interface {
    pub fn named(name: &str) -> io::Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { socket, name: c_chars(name.as_bytes()) })
    }

    pub fn numbered(index: u32) -> io::Result<Self> {
        Self::named(&rustix::net::netdevice::index_to_name(Self::named("")?.socket, index)?)
    }

    pub fn name(&self) -> String {
        let bytes = self.name.iter().map(|byte| byte.to_ne_bytes()[0]);
        bytes.take_while(|byte| *byte != 0).map(char::from).collect()
    }

    /// Makes a tap that lasts as long as its namespace, and that the user `owner` may attach to.
    pub fn create_tap(name: &str, owner: u32) -> io::Result<Self> {
        const TAP_WITHOUT_PACKET_INFO: libc::c_short = 0x1002;
        let tap = Self::named(name)?;
        let tun = std::fs::File::options().read(true).write(true).open("/dev/net/tun")?;
        let request = tap.request(|value| value.ifru_flags = TAP_WITHOUT_PACKET_INFO);
        // SAFETY: TUNSETIFF takes an `ifreq`.
        unsafe { ioctl(&tun, libc::TUNSETIFF, request) }?;
        for (setting, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
            // SAFETY: both take a number, and touch no memory.
            if unsafe { libc::ioctl(tun.as_raw_fd(), setting, libc::c_ulong::from(value)) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(tap)
    }

    pub fn bring_up(&self) -> io::Result<()> {
        self.set(libc::SIOCSIFFLAGS, |value| value.ifru_flags = 1)
    }

    /// Configures this as the `own` end, with its address.
    pub fn connect(&self, own: End, peer: End) -> io::Result<()> {
        self.set_address(own.address, NETMASK)?;
        self.pair(own, peer)
    }

    pub fn set_address(&self, address: Ipv4Addr, netmask: Ipv4Addr) -> io::Result<()> {
        self.set(libc::SIOCSIFADDR, |value| value.ifru_addr = internet_address(address))?;
        self.set(libc::SIOCSIFNETMASK, |value| value.ifru_netmask = internet_address(netmask))
    }

    /// Brings this up with the MAC of `own`. The peer gets a static ARP entry, because a lost ARP request costs a second.
    pub fn pair(&self, own: End, peer: End) -> io::Result<()> {
        self.set(libc::SIOCSIFHWADDR, |value| value.ifru_hwaddr = hardware_address(own.mac))?;
        self.bring_up()?;
        let neighbour = libc::arpreq {
            arp_pa: internet_address(peer.address),
            arp_ha: hardware_address(peer.mac),
            arp_flags: libc::ATF_COM | libc::ATF_PERM,
            arp_netmask: internet_address(Ipv4Addr::UNSPECIFIED),
            arp_dev: self.name,
        };
        // SAFETY: SIOCSARP takes an `arpreq`.
        unsafe { ioctl(&self.socket, libc::SIOCSARP, neighbour) }
    }

    /// Adds the default route.
    pub fn route_through(&self, gateway: Ipv4Addr) -> io::Result<()> {
        let anywhere = internet_address(Ipv4Addr::UNSPECIFIED);
        // SAFETY: `rtentry` is plain C data, for which all zeros is valid.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = anywhere;
        route.rt_genmask = anywhere;
        route.rt_gateway = internet_address(gateway);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: SIOCADDRT takes an `rtentry`, and this one's only pointer is null.
        unsafe { ioctl(&self.socket, libc::SIOCADDRT, route) }
    }

    fn set(
        &self,
        setting: libc::Ioctl,
        fill: impl FnOnce(&mut libc::__c_anonymous_ifr_ifru),
    ) -> io::Result<()> {
        // SAFETY: every caller passes a SIOCSIF* request, and those take an `ifreq`.
        unsafe { ioctl(&self.socket, setting, self.request(fill)) }
    }

    fn request(&self, fill: impl FnOnce(&mut libc::__c_anonymous_ifr_ifru)) -> libc::ifreq {
        // SAFETY: `ifreq` is plain C data, for which all zeros is valid.
        let mut request = libc::ifreq { ifr_name: self.name, ..unsafe { std::mem::zeroed() } };
        fill(&mut request.ifr_ifru);
        request
    }
}

/// # Safety
///
/// `request` must touch no memory but one `T`.
unsafe fn ioctl<T>(file: &impl AsFd, request: libc::Ioctl, mut argument: T) -> io::Result<()> {
    // SAFETY: `argument` outlives the call, and the caller vouches for its type.
    match unsafe { libc::ioctl(file.as_fd().as_raw_fd(), request, &raw mut argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn internet_address(address: Ipv4Addr) -> libc::sockaddr {
    let [a, b, c, d] = address.octets();
    libc::sockaddr { sa_family: AddressFamily::INET.as_raw(), sa_data: c_chars(&[0, 0, a, b, c, d]) }
}

fn hardware_address(mac: [u8; 6]) -> libc::sockaddr {
    libc::sockaddr { sa_family: libc::ARPHRD_ETHER, sa_data: c_chars(&mac) }
}

fn c_chars<const N: usize>(bytes: &[u8]) -> [libc::c_char; N] {
    std::array::from_fn(|i| bytes.get(i).map_or(0, |byte| libc::c_char::from_ne_bytes([*byte])))
}
